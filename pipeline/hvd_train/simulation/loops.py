"""Outputs that end in a repetition loop flatter any cache, so they are counted apart."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

Item = TypeVar("Item")

_ROUNDS, _LEAST_TOKENS = 3, 24


def ends_in_loop(output: ArrayLike) -> bool:
    """In three or more rounds of one block, over 24 tokens at least."""
    backwards = np.asarray(output)[-2::-1]  # the last may be an end token
    for period in map(int, 1 + np.flatnonzero(backwards[1:] == backwards[:1])):
        span = max(_ROUNDS * period, _LEAST_TOKENS)
        if span <= len(backwards) and (backwards[period:span] == backwards[: span - period]).all():
            return True
    return False


def without_loops(items: Sequence[Item], output: Callable[[Item], ArrayLike]) -> Sequence[Item]:
    """Loops count only where there is nothing else."""
    return [item for item in items if not ends_in_loop(output(item))] or items
