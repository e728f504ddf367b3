"""Outputs that end in a repetition loop flatter any cache, so they are counted apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hvd_train.common.corpus import Trace

Item = TypeVar("Item")

_ROUNDS, _LEAST_TOKENS = 3, 24
_USUAL_SHARE = 0.25


def ends_in_loop(output: ArrayLike) -> bool:
    """In three or more rounds of one block, over 24 tokens at least."""
    backwards = np.asarray(output)[-2::-1]  # the last may be an end token
    for period in map(int, 1 + np.flatnonzero(backwards[1:] == backwards[:1])):
        span = max(_ROUNDS * period, _LEAST_TOKENS)
        if span <= len(backwards) and (backwards[period:span] == backwards[: span - period]).all():
            return True
    return False


def blank_loops(traces: Sequence[Trace]) -> list[Trace]:
    """Empties the loops of training and validation, since later turns need their prompts.

    Where over a quarter of those outputs loop, that is what the model does, and they stay.
    """
    learnt = [trace.request.split != "test" for trace in traces]
    loops = [
        is_learnt and ends_in_loop(it.output) for it, is_learnt in zip(traces, learnt, strict=True)
    ]
    if sum(loops) > _USUAL_SHARE * sum(learnt):
        return list(traces)
    return [
        replace(it, output=it.output[:0]) if is_loop else it
        for it, is_loop in zip(traces, loops, strict=True)
    ]


def without_loops(items: Sequence[Item], output: Callable[[Item], ArrayLike]) -> Sequence[Item]:
    """Loops count only where there is nothing else."""
    return [item for item in items if not ends_in_loop(output(item))] or items
