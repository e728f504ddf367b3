"""Corrects measured costs by the passes that really run, as the machine may have been busy."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from hvd.allocation.costs import PassCosts

_REMEMBERED, _PASSES_PER_FIT = 256, 8
_NOISE = 0.15  # of one pass's time; a size's passes must stray further to change the curve's shape
_ENOUGH_PASSES = 3  # to know a size
_STALE = 0.85  # a measured cost is a best time, so few passes should beat it by so much


class LiveCosts(PassCosts):
    """The whole curve follows the recent passes' median, and each size its own passes' too."""

    def __init__(self, measured: PassCosts, when_stale: Callable[[], object]) -> None:
        super().__init__(**vars(measured))
        self._measured = self._corrected = measured
        self._when_stale = when_stale
        self._passes = deque[tuple[int, float]](maxlen=_REMEMBERED)  # a knot, and a log-ratio
        self._count, self._was_stale = 0, False

    def of_pass(self, tokens: Any, context: Any = 0, pairs: Any = 0) -> Any:
        return self._corrected.of_pass(tokens, context, pairs)

    def record(self, tokens: int, context: int, pairs: int, seconds: float) -> None:
        knot = int(np.abs(np.subtract(self.tokens, tokens)).argmin())
        self._passes.append(
            (knot, np.log(seconds / self._measured.of_pass(tokens, context, pairs)))
        )
        self._count += 1
        if self._count % _PASSES_PER_FIT == 0:
            self._fit()

    def _fit(self) -> None:
        knots, errors = map(np.array, zip(*self._passes, strict=True))
        common, (seen, counts) = np.median(errors), np.unique(knots, return_counts=True)
        own = np.array([np.median(errors[knots == knot]) for knot in seen])
        noise = _NOISE / np.sqrt(counts)
        shifts = own - common - np.clip(own - common, -noise, noise)
        tokens, scale = np.array(self.tokens), float(np.exp(common))
        costs = scale * np.exp(np.interp(tokens, tokens[seen], shifts)) * self.costs
        # A size that seems too dear would never be tried, so the next one up counts as cheap.
        widest = seen[counts >= min(_ENOUGH_PASSES, counts.max())][-1]
        if (untried := widest + 1) < len(tokens):
            hoped = costs[widest] * (tokens[untried] / tokens[widest]) ** 0.5
            costs[untried] = min(costs[untried], hoped)
        # No pass costs more for each token than a smaller one, nor more in all than a larger one.
        costs = tokens * np.minimum.accumulate(costs / tokens)
        costs = np.minimum.accumulate(costs[::-1])[::-1]
        self._corrected = PassCosts(
            self.tokens, costs.tolist(), scale * self.per_context_token, scale * self.per_pair
        )
        is_stale = ((own + noise < np.log(_STALE)) & (counts >= _PASSES_PER_FIT)).any()
        if is_stale and not self._was_stale:  # by now, another process may have measured anew
            self._was_stale = True
            self._when_stale()
