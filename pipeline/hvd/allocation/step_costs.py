"""What a step of the server costs, learnt from the steps that it takes."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

import numpy as np
from scipy.optimize import nnls

from hvd.allocation.costs import PassCosts

# A step's time is linear between these numbers of tokens.
_KNOTS = np.array([1, 2, 3, *(2**power for power in range(2, 17))])
_WIDTHS = np.diff(_KNOTS)
_CONTEXT_UNIT, _PAIR_UNIT = 1e3, 1e4
# Sizes that it has not seen count as cheap, so it tries them.
_PULL_TO_LEAST = 0.02 / np.array([np.inf, *_WIDTHS, 0.1, 0.1])
_LEAST_SHARE = 0.001 * np.array([0, *_WIDTHS, 0, 0])  # of the first token's time
_MEMORY_STEPS = 1000
_SURPRISE, _RECURS_WITHIN = 3, 8
_FIRST_STEPS, _STEPS_PER_FIT = 32, 16


class StepCosts:
    """Least squares on relative errors, so that a stalled step counts for little."""

    def __init__(self) -> None:
        terms = len(_PULL_TO_LEAST)
        self._products, self._sums = np.zeros((terms, terms)), np.zeros(terms)
        self._weights = _LEAST_SHARE.copy()
        self._weights[0] = 1
        self._prompt_tokens = deque([0], _FIRST_STEPS)
        self._surprises = deque[bool](maxlen=_RECURS_WITHIN)
        self._steps = 0
        self.curve = self._curve()

    @property
    def usual_prompt_tokens(self) -> int:
        """In a step. On a busy server, drafts come on top of those."""
        return median_low(self._prompt_tokens)

    def record(
        self, contexts: Sequence[int], tokens: Sequence[int], of_prompts: int, seconds: float
    ) -> None:
        self._prompt_tokens.append(of_prompts)
        covered = np.clip((sum(tokens) - _KNOTS[:-1]) / _WIDTHS, 0, 1)
        pairs = np.dot(contexts, tokens) - sum(contexts)
        terms = np.array([1, *covered, sum(contexts) / _CONTEXT_UNIT, pairs / _PAIR_UNIT])
        if self._is_stall(seconds, terms @ self._weights):
            return
        terms /= seconds
        kept = 1 - 1 / _MEMORY_STEPS
        self._products = kept * self._products + np.outer(terms, terms)
        self._sums = kept * self._sums + terms
        self._steps += 1
        if self._steps <= _FIRST_STEPS or self._steps % _STEPS_PER_FIT == 0 or self._surprises[-1]:
            self._fit()
            self.curve = self._curve()

    def _is_stall(self, seconds: float, expected: float) -> bool:
        """A size that seemed slow is not tried again, so a surprise counts only if it recurs."""
        is_surprise = self._steps > 0 and seconds > _SURPRISE * expected
        recurs = any(self._surprises)
        self._surprises.append(is_surprise)
        return is_surprise and not recurs

    def _fit(self) -> None:
        """No term may fall under its least value."""
        typical = self._sums[0] / self._products[0, 0]
        least = _LEAST_SHARE * min(typical, self._weights[0])
        least[0] = typical / 1000
        root = np.linalg.cholesky(self._products + np.diag(_PULL_TO_LEAST / typical**2))
        wanted = np.linalg.solve(root, self._sums - self._products @ least)
        self._weights = least + nnls(root.T, wanted)[0]

    def _curve(self) -> PassCosts:
        *parts, per_context, per_pair = self._weights
        return PassCosts(
            tokens=(_KNOTS - self.usual_prompt_tokens).tolist(),
            costs=np.cumsum(parts).tolist(),
            per_context_token=per_context / _CONTEXT_UNIT,
            per_pair=per_pair / _PAIR_UNIT,
        )
