"""Checks that speculation changed no output."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hvd.base.errors import HVDError
from hvd.targets.model import Model

# How far below the stock model's best logit a chosen token may lie. Half precision rounds a logit
# near 30 to steps of 1/64 (float16) or 1/8 (bfloat16), and passes of other sizes round otherwise.
LOGIT_MARGINS = {torch.float32: 1e-3, torch.float16: 0.125, torch.bfloat16: 1.0}
# Rounding now and then strays further, and that must not end a run of hours. A bug does so often,
# or by much.
TOLERATED_SHARE = 0.001  # of a method's tokens
GROSS_GAP = 2.0  # past the margin
_LARGEST_GAP = 1e6  # JSON has no infinity


class Gaps(NamedTuple):
    """Of one output's tokens, to the stock model's best logit."""

    largest: float
    outliers: int  # tokens past the margin


class Exactness:
    """In float32, outputs must equal greedy's. In half precision, near-ties may flip."""

    def __init__(self, stock: Any, model: Model, margin: float | None) -> None:
        self._stock = stock
        self._model = model
        self._must_equal = margin is None and model.dtype == torch.float32
        self.margin = LOGIT_MARGINS[model.dtype] if margin is None else margin

    def check(
        self, name: str, prompt: list[int], outputs: Mapping[str, Sequence[int]]
    ) -> dict[str, Gaps]:
        """By method. Outliers in half precision are left for `outlier_fault` to judge."""
        found: dict[tuple[int, ...], Gaps] = {}
        for method, output in outputs.items():
            if self._must_equal and output != outputs["greedy"]:
                raise HVDError(
                    f"{method} differs from greedy on the prompt {name}; if that is a tie between "
                    "two logits, evaluate.logit_margin=0.001 passes it, and otherwise it is a bug."
                )
            if tuple(output) not in found:
                gaps = self._gaps(prompt, list(output))
                # Where the stock model overflows, a token is an outlier of unknown size.
                largest = float(gaps.nan_to_num(0, _LARGEST_GAP).max())
                found[tuple(output)] = Gaps(largest, len(gaps) - int((gaps <= self.margin).sum()))
            if (gaps_of := found[tuple(output)]).outliers and self._model.dtype == torch.float32:
                raise HVDError(
                    f"On the prompt {name}, {method} chose a token {gaps_of.largest:.3g} below the "
                    f"stock model's best logit, past evaluate.logit_margin={self.margin:g}; "
                    "report a bug."
                )
        return {method: found[tuple(output)] for method, output in outputs.items()}

    @torch.inference_mode()
    def _gaps(self, prompt: list[int], output: list[int]) -> torch.Tensor:
        ids = torch.tensor([prompt + output[:-1]], device=self._stock.device)
        can_trim = "logits_to_keep" in inspect.signature(self._stock.forward).parameters
        options = {"logits_to_keep": len(output)} if can_trim else {}
        logits = self._stock(ids, use_cache=False, **options).logits[0, -len(output) :]
        rules = self._model.rules_for(prompt, len(output))
        if not rules.is_plain:
            rows = enumerate(logits)
            logits = torch.cat([rules.scores(row[None], prompt + output[:at]) for at, row in rows])
        chosen = logits.gather(1, torch.tensor(output, device=logits.device)[:, None])[:, 0]
        gaps: torch.Tensor = logits.amax(1).float() - chosen.float()
        return gaps.cpu()


def outlier_fault(margin: float, largest: float, outliers: int, tokens: int) -> str | None:
    """What rounding cannot explain, if anything."""
    if largest > margin + GROSS_GAP:
        return f"chose a token {largest:.3g} below the stock model's best logit"
    if outliers > max(1, TOLERATED_SHARE * tokens):
        return f"chose {outliers} of {tokens} tokens over {margin:g} below the stock model's best"
    return None
