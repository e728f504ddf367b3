"""Where a text stands in both indexes, and how well each has foretold it.

The committed text has such a match cursor, and so has each node of a draft.
"""

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    BEST_EDGE,
    FIRST_EDGE,
    LENGTH,
    LINK,
    NONE,
    ROOT,
    TARGET,
    TOKEN,
    Automaton,
    follow,
    suffix_node,
)

LONGEST_SKIP = 3  # tokens of the source that an edit may replace, and the copy still resume
_SHORTEST_COPY = 4
_HIT_RATE_STEP = 0.125

# The longest suffix that something has followed.
MATCH = np.dtype([("node", np.int64), ("length", np.int64), ("hit_rate", np.float64)], align=True)
MATCH_CURSOR = np.dtype(
    [
        ("token", np.int64),
        ("in_request", MATCH),
        ("in_global", MATCH),
        # Where the request last copied from. An edit breaks the match, but not this.
        ("source", np.int64),
        ("copied", np.int64),
        ("since_copy", np.int64),
        # These are set only in a draft, from the candidate that the cursor has taken.
        ("offer", np.int64),
        ("entry", np.int64),
        ("similarity", np.float64),
    ],
    align=True,
)


@kernel
def seat(match: Record, automaton: Automaton, node: int, length: int) -> None:
    rows = automaton.rows
    node = suffix_node(automaton, node, length)
    while node != ROOT and rows[node, BEST_EDGE] == NONE:
        node = rows[node, LINK]
        length = rows[node, LENGTH]
    match.node, match.length = node, length


@kernel
def _rate(match: Record, automaton: Automaton, token: int) -> None:
    rows = automaton.rows
    hit = match.node != ROOT and rows[rows[match.node, BEST_EDGE], TOKEN] == token
    match.hit_rate += _HIT_RATE_STEP * (hit - match.hit_rate)


@kernel
def source_edge(cursor: Record, request: Automaton, skip: int) -> int:
    """The edge of the source's next token but `skip`. First edges follow a first occurrence."""
    rows = request.rows
    edge: int = NONE if cursor.source == ROOT else rows[cursor.source, FIRST_EDGE]
    for _ in range(skip):
        if edge != NONE:
            edge = rows[rows[edge, TARGET], FIRST_EDGE]
    return edge


@kernel
def take_in(cursor: Record, request: Automaton, shared: Automaton, token: int) -> None:
    """Judge what was foretold against `token`. The matches must be seated again afterwards."""
    _rate(cursor.in_request, request, token)
    _rate(cursor.in_global, shared, token)
    cursor.token = token
    rows = request.rows
    for skip in range(LONGEST_SKIP + 1):
        edge = source_edge(cursor, request, skip)
        if edge != NONE and rows[edge, TOKEN] == token:
            cursor.source, cursor.since_copy = rows[edge, TARGET], 0
            cursor.copied = 1 if skip else cursor.copied + 1
            return
    cursor.copied = 0
    cursor.since_copy += 1


@kernel
def find_source(cursor: Record) -> None:
    match = cursor.in_request
    if cursor.copied == 0 and match.length >= _SHORTEST_COPY:
        cursor.source, cursor.copied, cursor.since_copy = match.node, match.length, 0


@kernel
def _move(match: Record, automaton: Automaton, token: int, depth: int) -> None:
    node, length = follow(automaton, match.node, match.length, token, depth)
    seat(match, automaton, node, length)


@kernel
def suppose(cursor: Record, request: Automaton, shared: Automaton, token: int, depth: int) -> None:
    """Move over a draft token."""
    take_in(cursor, request, shared, token)
    _move(cursor.in_request, request, token, depth)
    _move(cursor.in_global, shared, token, depth)
    find_source(cursor)
