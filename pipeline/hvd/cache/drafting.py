"""Picks the draft that an automaton offers for a context, as SuffixDecoding does."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hvd.base.constants import LONGEST_DRAFT
from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    BEST_EDGE,
    COUNT,
    LENGTH,
    LINK,
    NONE,
    ROOT,
    TARGET,
    TOKEN,
    Automaton,
    Ints,
    suffix_node,
)

if TYPE_CHECKING:
    from hvd.base.settings import CacheSettings

DRAFT = np.dtype(
    [
        ("score", np.float64),
        ("length", np.int64),
        ("match_length", np.int64),
        ("match_count", np.int64),
        ("from_request", np.int64),
        ("tokens", np.int32, LONGEST_DRAFT),
    ],
    align=True,
)


class Limits(NamedTuple):
    draft_tokens: Ints  # the longest draft allowed, by length of match
    min_probability: float


def draft_limits(settings: "CacheSettings") -> Ints:
    """The longest draft allowed, by length of match."""
    allowed = [
        min(
            settings.max_draft_tokens,
            max(0, math.floor(settings.factor * match + settings.offset)),
            settings.max_depth - match,
        )
        for match in range(settings.max_depth)
    ]
    return np.array(allowed, np.int32)


@kernel
def _score(automaton: Automaton, node: int, most: int, floor: float) -> tuple[float, int]:
    """The score and length of the chain of most frequent tokens from `node`."""
    rows = automaton.rows
    score, probability, length = 0.0, 1.0, 0
    while length < most and rows[node, BEST_EDGE] != NONE:
        child = rows[rows[node, BEST_EDGE], TARGET]
        probability *= rows[child, COUNT] / rows[node, COUNT]
        if probability < floor:
            break
        score += probability
        length += 1
        node = child
    return score, length


@kernel
def improve_draft(
    draft: Record, automaton: Automaton, node: int, match: int, limits: Limits
) -> bool:
    """Replace `draft` if a suffix of the cursor scores higher. Ties keep the longer match."""
    rows = automaton.rows
    node = suffix_node(automaton, node, match)
    best = NONE
    while node != ROOT:
        shorter = rows[rows[node, LINK], LENGTH]
        most = 0
        for length in range(shorter + 1, match + 1):
            most = max(most, limits.draft_tokens[length])
        if most > draft.score:  # a token adds at most 1
            score, length = _score(automaton, node, most, limits.min_probability)
            if score > draft.score:
                while limits.draft_tokens[match] < length:
                    match -= 1
                best = node
                draft.score, draft.length = score, length
                draft.match_length, draft.match_count = match, rows[node, COUNT]
        node, match = rows[node, LINK], shorter
    if best == NONE:
        return False
    for position in range(draft.length):
        edge = rows[best, BEST_EDGE]
        draft.tokens[position] = rows[edge, TOKEN]
        best = rows[edge, TARGET]
    return True
