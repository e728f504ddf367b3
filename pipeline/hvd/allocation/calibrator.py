"""Corrects the predicted chances by what the target has lately accepted.

It is a logistic regression that learns as decoding goes on. Alone, a predictor's odds are scaled
and shifted, since a bundle has seen only older traffic, at one temperature. Where a model drafter
has an opinion too, the two are blended, so that any drafter serves with any bundle.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hvd.base.jit import kernel
from hvd.base.tree import Tree
from hvd.cache.features import named_columns

# Each signal's first weight and its learning rate. Odds are logarithmic.
_SIGNALS = {
    "bias": (0, 0.02),
    "odds": (1, 0.005),
    "guided_bias": (-0.5, 0.01),
    "guided_odds": (0.6, 0.01),
    "drafted": (1, 0.01),  # the drafter offers this token
    "drafted_odds": (0.6, 0.01),
    "rival": (-1.5, 0.01),  # the drafter's probability for the other tokens that it offers
}
SIGNAL = named_columns(list(_SIGNALS))
FIRST_WEIGHTS, _RATES = np.array(list(_SIGNALS.values())).T.copy()
_LEAST_SLOPE = 0.2
_SUREST = 0.999


@kernel
def log_odds(chance: float) -> float:
    chance = min(max(chance, 1 - _SUREST), _SUREST)
    return math.log(chance / (1 - chance))


@kernel
def calibrated(signals: np.ndarray, weights: np.ndarray) -> float:
    odds = 0.0
    for signal in range(len(weights)):
        odds += weights[signal] * signals[signal]
    return 1 / (1 + math.exp(-odds))


@kernel
def adjust(weights: np.ndarray, errors: np.ndarray) -> None:
    """`errors` sums each signal times what its node's chance was too low by."""
    for signal in range(len(weights)):
        weights[signal] += _RATES[signal] * errors[signal]
    weights[SIGNAL.odds] = max(_LEAST_SLOPE, weights[SIGNAL.odds])


class Calibrator:
    def __init__(self) -> None:
        self.weights = FIRST_WEIGHTS.copy()

    def leave_drafter_to_predictor(self) -> None:
        """For one that has learnt from the drafter's offers, so that they do not count twice."""
        self.weights[SIGNAL.guided_bias :] = 0
        self.weights[SIGNAL.guided_odds] = 1

    def apply(self, tree: Tree) -> Tree:
        """The tree with corrected chances. One that has signals is computed again from them."""
        signals, chances = tree.signals, [1.0]
        if signals is None:
            signals = np.zeros((len(tree), len(SIGNAL)))
            signals[:, SIGNAL.bias], signals[:, SIGNAL.odds] = 1, list(map(log_odds, tree.steps))
        for parent, step in zip(tree.parents[1:], self._steps(signals[1:]).tolist(), strict=True):
            chances.append(chances[parent] * step)
        return replace(tree, chances=chances, signals=signals)

    def _steps(self, signals: np.ndarray) -> Any:
        return 1 / (1 + np.exp(-signals @ self.weights))
