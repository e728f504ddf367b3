"""Decides when a model drafter is worth asking.

It measures how much time the drafter saves and how much it costs, apart for cycles in which the
tree without it is poor, fair or good. The drafter is asked only where it has been saving time.
"""

from bisect import bisect_left

import numpy as np

_EXPECTED_TOKENS = (1.4, 1.8, 2.3, 3.0, 4.0)  # the edges between kinds of cycle
KINDS = len(_EXPECTED_TOKENS) + 1
_MEMORY, _SHIPPED_WEIGHT = 50, 20  # in drafts
_ALLOWANCE = 0.003  # passes that each cycle may lose, so that the drafter is tried again
_LEAST_SAVING = -4.0  # one stall must not silence it for long


class DrafterBudget:
    """Its savings are means, in passes of the target, after the drafter's own cost."""

    def __init__(self, savings: np.ndarray | None = None, only_measures: bool = False) -> None:
        """Without earlier `savings`, it hopes for a pass from every draft."""
        self.savings, self._drafts = [1.0] * KINDS, [0 if only_measures else 1] * KINDS
        if savings is not None and savings.shape == (KINDS,) and np.isfinite(savings).all():
            self.savings = savings.clip(_LEAST_SAVING).astype(float).tolist()
            self._drafts = [_SHIPPED_WEIGHT] * KINDS
        self._credit, self._only_measures = 0.0, only_measures

    def affords(self, expected: float) -> bool:
        saving = self.savings[bisect_left(_EXPECTED_TOKENS, expected)]
        if saving >= 0 or self._only_measures:
            return True
        self._credit = min(self._credit + _ALLOWANCE, self._price)
        return self._credit == self._price

    def book(self, expected: float, saved: float) -> None:
        """A trial is paid for only here, as a server's head drafts a step after it is asked."""
        kind = bisect_left(_EXPECTED_TOKENS, expected)
        if self.savings[kind] < 0:
            self._credit -= self._price
        self._drafts[kind] += self._only_measures or self._drafts[kind] < _MEMORY
        self.savings[kind] += (max(saved, _LEAST_SAVING) - self.savings[kind]) / self._drafts[kind]

    @property
    def _price(self) -> float:
        """The same for every trial, or the kind that loses least would get them all."""
        return -min(self.savings)
