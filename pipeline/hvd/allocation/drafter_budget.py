"""Decides when a model drafter is worth asking.

It measures how much time the drafter saves and how much it costs, apart for cycles in which the
cache's own tree is poor, fair or good. The drafter is asked only where it has been saving time.
"""

from bisect import bisect_left

_EXPECTED_TOKENS = (1.5, 2.5, 4.0)  # the edges between kinds of cycle
# In passes of the target:
_LEAST_CREDIT, _FIRST_CREDIT, _MOST_CREDIT = -4.0, 4.0, 40.0
_ALLOWANCE = 0.01  # for every cycle without the drafter, so that it is tried again


class DrafterBudget:
    def __init__(self) -> None:
        self._credit = [_FIRST_CREDIT] * (len(_EXPECTED_TOKENS) + 1)

    def affords(self, expected: float) -> bool:
        kind = bisect_left(_EXPECTED_TOKENS, expected)
        if self._credit[kind] < 0:
            self._credit[kind] += _ALLOWANCE
        return self._credit[kind] >= 0

    def book(self, expected: float, gain: float) -> None:
        kind = bisect_left(_EXPECTED_TOKENS, expected)
        self._credit[kind] = min(max(self._credit[kind] + gain, _LEAST_CREDIT), _MOST_CREDIT)
