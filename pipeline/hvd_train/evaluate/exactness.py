"""Checks that speculation changed no output."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hvd.base.errors import HVDError
from hvd.targets.model import Model

# How far below the stock model's best logit a chosen token may lie. Half precision rounds a logit
# near 30 to steps of 1/64 (float16) or 1/8 (bfloat16), and passes of other sizes round otherwise.
LOGIT_MARGINS = {torch.float32: 1e-3, torch.float16: 0.125, torch.bfloat16: 1.0}


class Exactness:
    """In float32, outputs must equal greedy's. In half precision, near-ties may flip."""

    def __init__(self, stock: Any, model: Model, margin: float | None) -> None:
        self._stock = stock
        self._model = model
        self._must_equal = margin is None and model.dtype == torch.float32
        self.margin = LOGIT_MARGINS[model.dtype] if margin is None else margin

    def check(self, name: str, prompt: list[int], outputs: Mapping[str, Sequence[int]]) -> float:
        """Returns the largest gap to the stock model's best logit. `outputs` is keyed by method."""
        gaps: dict[tuple[int, ...], float] = {}
        for method, output in outputs.items():
            if self._must_equal and output != outputs["greedy"]:
                raise HVDError(
                    f"{method} differs from greedy on the prompt {name}; if that is a tie between "
                    "two logits, evaluate.logit_margin=0.001 passes it, and otherwise it is a bug."
                )
            if tuple(output) not in gaps:
                gaps[tuple(output)] = gap = self.largest_gap(prompt, list(output))
                if not gap <= self.margin:
                    raise HVDError(
                        f"On the prompt {name}, {method} chose a token {gap:.3g} below the stock "
                        f"model's best logit, past evaluate.logit_margin={self.margin:g}; try "
                        "target.dtype=float32, and report a bug if it stays."
                    )
        return max(gaps.values())

    @torch.inference_mode()
    def largest_gap(self, prompt: list[int], output: list[int]) -> float:
        ids = torch.tensor([prompt + output[:-1]], device=self._stock.device)
        can_trim = "logits_to_keep" in inspect.signature(self._stock.forward).parameters
        options = {"logits_to_keep": len(output)} if can_trim else {}
        logits = self._stock(ids, use_cache=False, **options).logits[0, -len(output) :]
        rules = self._model.rules_for(prompt, len(output))
        if not rules.is_plain:
            rows = enumerate(logits)
            logits = torch.stack([rules.scores(row, prompt + output[:at]) for at, row in rows])
        chosen = logits.gather(1, torch.tensor(output, device=logits.device)[:, None])[:, 0]
        return float((logits.amax(1).float() - chosen.float()).max())
