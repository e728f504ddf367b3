"""What a pass of the target costs, whether that is measured, learnt from a server or assumed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hvd.base.constants import LARGEST_TREE
from hvd.cache.features import Floats

WIDEST_PASS = 2**16
_DRAFTED = np.arange(LARGEST_TREE)


@dataclass(frozen=True)
class PassCosts:
    """In any one unit. A pass costs its tokens, the context that it reads, and their pairs."""

    tokens: Sequence[int]  # ascending; costs are linear between them
    costs: Sequence[float]
    per_context_token: float = 0
    per_pair: float = 0  # of a context token and a draft token

    @classmethod
    def linear(cls, token: float) -> Self:
        """In passes over one token, where each further token adds `token`."""
        return cls(tokens=[1, WIDEST_PASS + 1], costs=[1, 1 + token * WIDEST_PASS])

    def of_pass(self, tokens: Any, context: Any = 0, pairs: Any = 0) -> Any:
        """Of all the pass's requests together. Arrays give an array."""
        own = np.interp(tokens, self.tokens, self.costs)
        return own + self.per_context_token * context + self.per_pair * pairs

    def record(self, tokens: int, context: int, pairs: int, seconds: float) -> None:
        """A pass that has run. Fixed costs learn nothing from it."""

    def at(self, context: Any, rows: int = 1) -> Floats:
        """A request's share of a pass over `rows` like it, by its number of draft tokens.

        An array of contexts gives a row for each.
        """
        together = rows * np.asarray(context)[..., None]
        whole = self.of_pass(rows * (_DRAFTED + 1), together, together * _DRAFTED)
        return np.asarray(whole / rows, np.float32)
