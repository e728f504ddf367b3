"""Runs a model exactly as `generate` does: the prompt in one pass, then a token at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvd.targets.interface import Block, Drafts, Scores, Session
from hvd.targets.stock import evaluating


def plain_generate(model: Any, prompt: Sequence[int], **options: Any) -> Any:
    """Greedy, with none of the generation config's penalties, stops or other loops."""
    configured = model.generation_config.to_diff_dict().keys() - {"use_cache"}
    unset = {key: None for key in configured if not key.startswith(("_", "transformers_"))}
    plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    ids = torch.tensor([prompt], device=model.device)
    with evaluating(model):
        return model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), **unset | plain | options
        )


class StepwiseTarget:
    drafts = Drafts.NONE
    batches = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        return StepwiseSession(self.model, rows, taps)


class StepwiseSession:
    def __init__(self, model: Any, rows: int, taps: Sequence[int]) -> None:
        self.lengths = [0] * rows
        self._model, self._taps = model, taps
        self._rows: dict[int, tuple[Any, Tensor, dict[str, Any]]] = {}  # as `_prepared` returns
        # RecurrentGemma keeps its state in its layers, where another sequence would overwrite it.
        self._modules = [vars(module) for module in model.modules()]
        self._states: dict[int, list[tuple[dict[str, Any], str, Tensor]]] = {}

    def verify(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        return {row: self._run(row, block) for row, block in blocks.items()}

    def keep(self, row: int, path: Sequence[int]) -> None:
        self.lengths[row] += 1

    def rewind(self, row: int, tokens: int) -> None:
        if tokens:
            raise NotImplementedError("generate never goes back")

    def restart(self, row: int) -> None:
        self.lengths[row] = 0

    def _run(self, row: int, block: Block) -> Scores:
        is_first = not self.lengths[row]
        assert len(block.tree) == 1 and (is_first or not block.unseen)
        if is_first:
            model, ids, state = plain_generate(
                self._model, block.tokens, max_new_tokens=1, custom_generate=_prepared
            )
        else:
            model, ids, state = self._rows[row]
            for attributes, name, tensor in self._states[row]:
                attributes[name] = tensor
            ids = torch.cat([ids, ids.new_tensor([block.tokens])], 1)
        new = None if is_first or not state["use_cache"] else 1
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=new, is_first_iteration=is_first, **state
        )
        if self._taps:
            inputs["output_hidden_states"] = True
        with evaluating(model):
            outputs = model(**inputs, return_dict=True)
        self._rows[row] = model, ids, model._update_model_kwargs_for_generation(outputs, state)
        places = _loose_tensors(self._modules) if is_first else self._states[row]
        self._states[row] = [(held, name, held[name]) for held, name, _ in places]
        self.lengths[row] += len(block.unseen)
        tapped = [outputs.hidden_states[layer][0, -len(block) :] for layer in self._taps]
        return Scores(outputs.logits[0, -1:], torch.cat(tapped, -1) if tapped else None)


def _loose_tensors(modules: list[dict[str, Any]]) -> list[tuple[dict[str, Any], str, Tensor]]:
    """Those that are neither parameters nor buffers."""
    items = ((held, name, value) for held in modules for name, value in held.items())
    return [item for item in items if isinstance(item[2], Tensor)]


def _prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **state: Any,
) -> tuple[Any, Tensor, dict[str, Any]]:
    """A loop that only hands back what `generate` has made ready: the cache, mask and positions."""
    return model, input_ids, state
