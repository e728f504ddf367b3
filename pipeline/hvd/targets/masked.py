"""Trees and batches through a model's own forward pass, with our masks and our cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from hvd.base.transfers import to_device
from hvd.targets.interface import Block, Drafts, Scores, Session
from hvd.targets.limits import rotation_switch
from hvd.targets.slots import Inputs, KeysAndValues, SlotSession, pad_blocks, visible_keys
from hvd.targets.stock import OwnPass

# Config keys of attention that depends on a key's place in the cache, which a tree scrambles.
_PLACE_BOUND = ("window_size", "attention_chunk_size", "alibi", "attn_temperature_tuning")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_HALVES = ("keys", "values")


def takes_masks(own_pass: OwnPass) -> bool:
    config = own_pass.config
    return (
        own_pass.only_attends
        and config._attn_implementation in ("eager", "sdpa")
        and "position_ids" in own_pass.arguments
        and not any(getattr(config, key, None) for key in _PLACE_BOUND)
        and rotation_switch(config) is None  # or one row of a pass would change another
        and set(_layer_types(config)) <= {_FULL, _SLIDING}
    )


def _layer_types(config: Any) -> Sequence[str]:
    sliding = getattr(config, "sliding_window", None)
    return getattr(config, "layer_types", None) or [_SLIDING if sliding else _FULL]


class MaskedTarget:
    drafts = Drafts.TREES
    batches = True

    def __init__(self, model: Any) -> None:
        self.own_pass = OwnPass(model)
        self.device: torch.device = model.device

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        return MaskedSession(self, rows, tokens, taps)


class MaskedSession(SlotSession):
    def __init__(self, target: MaskedTarget, rows: int, tokens: int, taps: Sequence[int]) -> None:
        super().__init__(rows)
        self._target = target
        self._taps = taps
        self._cache = _SlotCache(rows, tokens, target.own_pass.config.num_hidden_layers)

    def _memory_of(self, row: int) -> Sequence[Tensor]:
        return [memory[row] for memory in self._cache.memories.values()]

    def _reserve(self, row: int, tokens: int, like: KeysAndValues) -> None:
        for layer, halves in like.items():
            for name, half in zip(_HALVES, halves, strict=True):
                self._cache.room((layer, name), tokens, half)

    def _layers_of(self, row: int) -> KeysAndValues:
        memories = self._cache.memories
        return {layer: [memories[layer, name][row] for name in _HALVES] for layer, _ in memories}

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        device, starts = self._target.device, [self.lengths[row] for row in blocks]
        width = max(map(len, blocks.values()))
        inputs = pad_blocks(list(blocks.values()), starts, width).to(device)
        self._cache.aim(list(blocks), inputs.slots, max(starts) + width)
        skipped = min(len(block.unseen) for block in blocks.values())
        _, logits, tapped = self._target.own_pass(
            self._cache,
            width - skipped,
            self._taps,
            input_ids=inputs.tokens,
            attention_mask=self._masks(inputs, max(starts) + width),
            position_ids=inputs.positions,
        )
        return {
            row: Scores(
                logits[index, len(block.unseen) - skipped : len(block) - skipped],
                None if tapped is None else tapped[index, : len(block)],
            )
            for index, (row, block) in enumerate(blocks.items())
        }

    def _masks(self, inputs: Inputs, span: int) -> Tensor | dict[str, Tensor]:
        own_pass, masks = self._target.own_pass, {}
        dtype = own_pass.model.dtype
        for kind in set(_layer_types(own_pass.config)):
            visible = visible_keys(inputs.starts, inputs.ancestry, span)
            if kind == _SLIDING:
                positions = torch.arange(span, device=visible.device).repeat(len(visible), 1)
                positions.scatter_(1, inputs.slots, inputs.positions)
                visible &= (
                    inputs.positions[..., None] - positions[:, None]
                    < own_pass.config.sliding_window
                )
            mask = visible.new_full(visible.shape, torch.finfo(dtype).min, dtype=dtype)
            masks[kind] = mask.masked_fill_(visible, 0)[:, None]
        return masks if len(masks) > 1 else masks[kind]


class _SlotCache(Cache):
    """Writes the keys and values of a pass where `aim` said, and returns those rows' memory."""

    def __init__(self, rows: int, tokens: int, layers: int) -> None:
        # A model that adds layers to its cache fails on a tuple, and so takes another path.
        fixed: Any = tuple(DynamicLayer() for _ in range(layers))
        super().__init__(layers=fixed)
        self.memories: dict[tuple[int, str], Tensor] = {}
        self._shape = rows, tokens

    def aim(self, rows: list[int], slots: Tensor, span: int) -> None:
        self._rows, self._slots, self._span = to_device(rows, slots.device), slots, span
        self._run = (
            slice(rows[0], rows[-1] + 1) if rows == [*range(rows[0], rows[-1] + 1)] else None
        )

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys = self._store((layer_idx, "keys"), key_states)
        return keys, self._store((layer_idx, "values"), value_states)

    def room(self, name: tuple[int, str], span: int, like: Tensor) -> Tensor:
        memory = old = self.memories.get(name)
        if memory is None or span > memory.shape[2]:
            rows, tokens = self._shape
            tokens = tokens if span <= tokens else span * 3 // 2
            memory = like.new_zeros(rows, like.shape[-3], tokens, like.shape[-1])
            self.memories[name] = memory
            if old is not None:
                memory[:, :, : old.shape[2]] = old
        return memory

    def _store(self, name: tuple[int, str], new: Tensor) -> Tensor:
        memory = self.room(name, self._span, new)
        chosen = self._rows.to(new.device)  # a model may lie on several devices
        memory[chosen[:, None], :, self._slots.to(new.device)] = new.transpose(1, 2)
        return memory[self._run or chosen, :, : self._span]
