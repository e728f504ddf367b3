"""Verification through any transformers model's own forward pass."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from hvd.targets.interface import Block, Drafts, Scores

# Config keys of attention that depends on a key's place in the cache, which a tree scrambles.
_PLACE_BOUND = ("sliding_window", "window_size", "attention_chunk_size", "alibi")


class StockTarget:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        stock = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.arguments = set(inspect.signature(stock.forward).parameters)
        self.cache_name = next(
            (name for name in ("cache", "cache_params") if name in self.arguments),
            "past_key_values",
        )
        self.drafts = self._supported_drafts()

    def _supported_drafts(self) -> Drafts:
        config = self.model.config.get_text_config()
        layers = {type(layer) for layer in DynamicCache(config=config).layers}
        stateful = getattr(self.model, "_is_stateful", False)
        if stateful or not layers <= {DynamicLayer, DynamicSlidingWindowLayer}:
            return Drafts.NONE
        takes_any_mask = (
            config._attn_implementation in ("eager", "sdpa")
            and "position_ids" in self.arguments
            and not any(getattr(config, key, None) for key in _PLACE_BOUND)
        )
        return Drafts.TREES if takes_any_mask else Drafts.CHAINS

    def open(self, sequences: int, tokens: int, taps: Sequence[int] = ()) -> "StockSession":
        return StockSession(self, sequences, taps)


class StockSession:
    """A batch is padded on the left, as in `generate`, and so takes no drafts."""

    def __init__(self, target: StockTarget, sequences: int, taps: Sequence[int]) -> None:
        self.lengths = [0] * sequences
        self._target = target
        self._taps = taps
        self._columns = 0
        self._tree_size = 1
        # Without a config every layer keeps all its keys, so sliding windows roll back too.
        self._cache: Any = DynamicCache() if target.drafts > Drafts.NONE else None

    def verify(self, blocks: Sequence[Block]) -> Scores:
        if len(blocks) > 1 and any(len(block.tree) > 1 for block in blocks):
            raise NotImplementedError("a batch on a model's own forward pass takes no drafts")
        target = self._target
        self._tree_size = len(blocks[0].tree)
        inputs = self._inputs(blocks)
        if "logits_to_keep" in target.arguments:
            inputs["logits_to_keep"] = self._tree_size
        if self._taps:
            inputs["output_hidden_states"] = True
        with evaluating(target.model):
            outputs = target.model(**inputs, **{target.cache_name: self._cache}, use_cache=True)
        self._cache = getattr(outputs, target.cache_name)
        self._columns += inputs["input_ids"].shape[1]
        for row, block in enumerate(blocks):
            self.lengths[row] += len(block.unseen)
        hidden = None
        if self._taps:
            tapped = torch.cat([outputs.hidden_states[layer] for layer in self._taps], -1)
            hidden = torch.cat([tapped[row, -len(block) :] for row, block in enumerate(blocks)])
        return Scores(outputs.logits[:, -self._tree_size :].flatten(0, 1), hidden)

    def _inputs(self, blocks: Sequence[Block]) -> dict[str, Any]:
        width = max(len(block) for block in blocks)
        tokens = torch.zeros(len(blocks), width, dtype=torch.long)
        positions = torch.zeros_like(tokens)
        mask = torch.zeros(len(blocks), self._columns + width, dtype=torch.long)
        for row, (block, seen) in enumerate(zip(blocks, self.lengths, strict=True)):
            tokens[row, -len(block) :] = torch.tensor(block.tokens)
            positions[row, -len(block) :] = torch.tensor(block.depths) + seen
            mask[row, -(seen + len(block)) :] = 1
        if not blocks[0].tree.is_chain:
            dtype = self._target.model.dtype
            mask = torch.zeros(1, 1, width, self._columns + width, dtype=dtype)
            hidden = torch.from_numpy(~blocks[0].ancestry())
            mask[0, 0, :, self._columns :].masked_fill_(hidden, torch.finfo(dtype).min)
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if "position_ids" in self._target.arguments:
            inputs["position_ids"] = positions
        return {name: tensor.to(self._target.device) for name, tensor in inputs.items()}

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        path, root = list(paths[0]), self._columns - self._tree_size
        if path[-1] >= len(path):
            for layer in self._cache.layers:
                for stored in (layer.keys, layer.values):
                    tree = stored[..., root:, :]
                    tree[..., : len(path), :] = tree[..., path, :]
        self._drop_columns(self._tree_size - len(path))
        self.lengths = [length + len(path) for length in self.lengths]

    def rewind(self, tokens: int) -> None:
        self._drop_columns(tokens)
        self.lengths[0] -= tokens

    def retain(self, sequences: Sequence[int]) -> None:
        self._cache.reorder_cache(torch.tensor(sequences, device=self._target.device))
        self.lengths = [self.lengths[row] for row in sequences]

    def _drop_columns(self, columns: int) -> None:
        if columns:
            self._cache.crop(-columns)
            self._columns -= columns


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turn dropout off, and hand the model back in the mode that its owner left it in."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
