"""How well the predictor finds the drafts that pay: the paper's Appendix G."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hvd.cache.features import COLUMN
from hvd_train.training.dataset import States

SCORING_BATCH = 16_384


@torch.no_grad()
def predictor_quality(
    network: Callable[[Tensor], Tensor], states: States, threshold: float
) -> dict[str, float]:
    parts = [torch.empty(3, 0)]
    for features, labels in states.batches(SCORING_BATCH):
        parts.append(torch.stack([network(features), features[:, COLUMN.suffix_score], labels]))
    predicted, score, accepted = torch.cat(parts, 1)
    pays = accepted >= threshold
    return {
        "states": len(accepted),
        "threshold": threshold,
        **{name: it or 0.0 for name, it in selection(predicted >= threshold, pays).items()},
        "average_precision": average_precision(predicted, pays),
        "suffix_score_average_precision": average_precision(score, pays),
    }


def selection(selected: Any, pays: Any) -> dict[str, float | None]:
    """From two arrays of booleans with an entry for each draft. A share of nothing is None."""
    chosen, paying, both = int(selected.sum()), int(pays.sum()), int((selected & pays).sum())
    shares = {
        "oracle_share": (paying, len(pays)),
        "selected_share": (chosen, len(pays)),
        "precision": (both, chosen),
        "recall": (both, paying),
    }
    return {name: part / whole if whole else None for name, (part, whole) in shares.items()}


def average_precision(ranking: Tensor, pays: Tensor) -> float:
    if not pays.any():
        return 0.0
    # It takes longer to import than most stages take to find that they are up to date.
    from torchmetrics.functional.classification import binary_average_precision

    # Outside [0, 1], torchmetrics applies a sigmoid, which would tie all long drafts.
    shifted = ranking.double() - ranking.min()
    return float(binary_average_precision(shifted / (shifted.max() + 1), pays))
