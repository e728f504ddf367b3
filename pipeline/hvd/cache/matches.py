"""Finds, for all of a node's candidates at once, the longest match that each has followed.

A large index lies in memory and not in the processor's caches. Going a level at a time lets all
candidates wait for their rows together, which takes a fraction of the time.
"""

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import (
    COLUMNS,
    FIRST_EDGE,
    LINK,
    NONE,
    ROOT,
    SIBLING,
    TARGET,
    Automaton,
    Ints,
    find_edge,
    first_slot,
    suffix_node,
)
from hvd.native.arrays import place_of
from hvd.native.vectors import fetch

FOLLOWED = np.dtype(
    [
        ("node", np.int64),  # of that match, which is ROOT if the token has followed none
        ("edge", np.int64),  # from that node, or NONE
        ("from_pair", np.int64),  # from the node of the last token alone, or NONE
    ],
    align=True,
)


@kernel
def _fetch_row(rows: Ints, row: int) -> None:
    fetch(place_of(rows) + COLUMNS * row)
    fetch(place_of(rows) + COLUMNS * row + COLUMNS - 1)


@kernel
def _fetch_edges(automaton: Automaton, node: int, shorter: int, found: Record, out: Record) -> None:
    """For the candidates that have followed the `shorter` match."""
    slots = automaton.slots
    for number in range(len(found)):
        if out[number].node == shorter:
            fetch(place_of(slots) + first_slot(automaton, node, found[number].token))
    for number in range(len(found)):
        if out[number].node == shorter:
            _fetch_row(automaton.rows, slots[first_slot(automaton, node, found[number].token)])


@kernel
def find_matches(
    automaton: Automaton, match: Record, found: Record, out: Record, chain: Ints
) -> int:
    """Fills `out` for the suffixes of `match`. Returns the node of its last token alone."""
    # Other requests may have split its node since, which would overrun `chain`.
    rows, node, levels = automaton.rows, suffix_node(automaton, match.node, match.length), 0
    while node != ROOT:
        _fetch_row(rows, rows[node, FIRST_EDGE])
        chain[levels], node, levels = node, rows[node, LINK], levels + 1
    for number in range(len(found)):
        out[number].node, out[number].edge, out[number].from_pair = ROOT, NONE, NONE
    shorter, is_any_left = ROOT, True
    for level in range(levels - 1, -1, -1):  # what has not followed a match follows no longer one
        if not is_any_left:
            break
        node, is_any_left = chain[level], False
        if rows[rows[node, FIRST_EDGE], SIBLING] != NONE:
            _fetch_edges(automaton, node, shorter, found, out)
        for number in range(len(found)):
            own = out[number]
            edge = find_edge(automaton, node, found[number].token) if own.node == shorter else NONE
            if edge != NONE:
                own.node, own.edge, is_any_left = node, edge, True
                if shorter == ROOT:
                    own.from_pair = edge
                    _fetch_row(rows, rows[edge, TARGET])
        shorter = node
    _fetch_edges(automaton, ROOT, ROOT, found, out)
    for number in range(len(found)):
        if out[number].node == ROOT:
            out[number].edge = find_edge(automaton, ROOT, found[number].token)
        if out[number].edge != NONE:
            _fetch_row(rows, rows[out[number].edge, TARGET])
    return int(chain[levels - 1]) if levels else ROOT
