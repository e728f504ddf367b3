"""How well the predictor finds the drafts that pay: the paper's Appendix G."""

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_average_precision

from hvd.cache.features import FEATURE_NAMES
from hvd_train.training.dataset import States
from hvd_train.training.network import FeatureNetwork

SCORING_BATCH = 16_384
SUFFIX_SCORE = FEATURE_NAMES.index("suffix_score")


@torch.no_grad()
def predictor_quality(
    network: FeatureNetwork, states: States, threshold: float
) -> dict[str, float]:
    parts = [torch.empty(3, 0)]
    for features, labels in states.batches(SCORING_BATCH):
        parts.append(torch.stack([network(features), features[:, SUFFIX_SCORE], labels]))
    predicted, score, accepted = torch.cat(parts, 1)
    pays, selected = accepted >= threshold, predicted >= threshold
    return {
        "states": len(accepted),
        "threshold": threshold,
        **precision_and_recall(*selection_counts(predicted, accepted, threshold).tolist()),
        "oracle_share": _share(int(pays.sum()), len(pays)),
        "selected_share": _share(int(selected.sum()), len(selected)),
        "average_precision": average_precision(predicted, pays),
        "suffix_score_average_precision": average_precision(score, pays),
    }


def selection_counts(predicted: Tensor, accepted: Tensor, threshold: float) -> Tensor:
    """How many drafts are selected, pay, and both."""
    selected, pays = predicted >= threshold, accepted >= threshold
    return torch.stack([selected.sum(), pays.sum(), (selected & pays).sum()])


def precision_and_recall(selected: int, paying: int, both: int) -> dict[str, float]:
    return {"precision": _share(both, selected), "recall": _share(both, paying)}


def _share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0


def average_precision(ranking: Tensor, pays: Tensor) -> float:
    if not pays.any():
        return 0.0
    # Outside [0, 1], torchmetrics applies a sigmoid, which would tie all long drafts.
    shifted = ranking.double() - ranking.min()
    return float(binary_average_precision(shifted / (shifted.max() + 1), pays))
