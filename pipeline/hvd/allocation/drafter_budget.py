"""What the allocator learns of a model drafter as it goes: how far to trust it, and when to ask.

Both are learnt live, so that any drafter serves with any bundle.
"""

from dataclasses import dataclass, field

import numpy as np

from hvd.allocation.growth import SIGNALS
from hvd.base.jit import Record

_FIRST_WEIGHTS = {"bias": -0.5, "odds": 0.6, "drafted": 1.0, "drafted_odds": 0.6, "rival": -1.5}
_LEARNING_RATE = 0.01

_EXPECTED_TOKENS = (1.5, 2.5, 4.0)  # the edges between kinds of cycle
# In passes of the target:
_LEAST_CREDIT, _FIRST_CREDIT, _MOST_CREDIT = -4.0, 4.0, 40.0
_ALLOWANCE = 0.01  # for every cycle without the drafter, so that it is tried again


class Trust:
    """A logistic regression over the predictor's and the drafter's opinions of a token."""

    def __init__(self) -> None:
        self.weights = np.array([_FIRST_WEIGHTS[name] for name in SIGNALS])

    def learn(self, nodes: Record, path: list[int]) -> None:
        """From the guided nodes whose parent was accepted."""
        signals = nodes["signals"]
        tested = np.flatnonzero(np.isin(nodes["parent"], path) & (signals[:, 0] > 0))
        errors = np.isin(tested, path) - 1 / (1 + np.exp(-signals[tested] @ self.weights))
        self.weights += _LEARNING_RATE * errors @ signals[tested]


class DrafterBudget:
    """The time that the drafter has saved, less its own, by how good the cache's tree was."""

    def __init__(self) -> None:
        self._credit = np.full(len(_EXPECTED_TOKENS) + 1, _FIRST_CREDIT)

    def affords(self, expected: float) -> bool:
        kind = np.searchsorted(_EXPECTED_TOKENS, expected)
        if self._credit[kind] < 0:
            self._credit[kind] += _ALLOWANCE
        return bool(self._credit[kind] >= 0)

    def book(self, expected: float, gain: float) -> None:
        kind = np.searchsorted(_EXPECTED_TOKENS, expected)
        self._credit[kind] = min(max(self._credit[kind] + gain, _LEAST_CREDIT), _MOST_CREDIT)


@dataclass(frozen=True)
class Guidance:
    trust: Trust = field(default_factory=Trust)
    ledger: DrafterBudget = field(default_factory=DrafterBudget)
