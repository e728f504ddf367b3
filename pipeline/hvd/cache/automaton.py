"""Counts every substring of some token sequences, up to a depth, in a suffix automaton.

A node stands for the substrings that end at the same places: the suffixes of its longest string
that are longer than its link's longest. They share one count and one most frequent next token,
so a token costs a few updates and at most five rows, whatever the depth.

A *cursor* is a node and the length of one of its strings.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvd.base.jit import kernel
from hvd.native.arrays import matrix_in, vector_in

Ints = NDArray[np.int32]

NONE = -1
ROOT = 0
ROWS_PER_TOKEN = 5  # n tokens make fewer than 2n nodes and 3n edges (Blumer et al., 1987)

# Nodes and edges share one table, so that one journal can undo both. A node's TOKEN is NONE.
COLUMNS = 6
TOKEN = 0
LENGTH, LINK, COUNT, BEST_EDGE, FIRST_EDGE = 1, 2, 3, 4, 5
# SEEN is how many tokens the automaton held when the edge was last taken. A node's first edge
# also names the one that was taken last.
SOURCE, TARGET, SIBLING, SEEN, LATEST_EDGE = 1, 2, 3, 4, 5

Place = tuple[int, int, int]  # a sequence's last node, and the cursor at its end
START: Place = (ROOT, ROOT, 0)

USED, PROTECTED, JOURNALED, TOKENS, CAPACITY = range(5)


class Automaton(NamedTuple):
    rows: Ints
    slots: Ints  # hash table from (node, token) to edge, linear probing; 0 is empty
    # USED rows, rows PROTECTED by the journal, rows JOURNALED, TOKENS held, and its CAPACITY
    sizes: NDArray[np.int64]
    journal: Ints  # a changed row as it was, then its number
    journaled: NDArray[np.bool_]


@kernel
def automaton_at(table: int) -> Automaton:
    """From the address of an index's table."""
    return Automaton(
        matrix_in(table, 0, np.int32, COLUMNS),
        vector_in(table, 1, np.int32),
        vector_in(table, 2, np.int64),
        matrix_in(table, 3, np.int32, COLUMNS + 1),
        vector_in(table, 4, np.bool_),
    )


@kernel
def has_room(automaton: Automaton, tokens: int) -> bool:
    return bool(automaton.sizes[TOKENS] + tokens <= automaton.sizes[CAPACITY])


@kernel
def first_slot(automaton: Automaton, node: int, token: int) -> int:
    mixed = (node * 0x9E3779B1 + token) * 0x2545F4914F6CDD1D
    return (mixed >> 32) & (len(automaton.slots) - 1)


@kernel
def _slot(automaton: Automaton, node: int, token: int) -> int:
    """Where the edge is, or where it would go."""
    rows, slots, slot = automaton.rows, automaton.slots, first_slot(automaton, node, token)
    while slots[slot] and (rows[slots[slot], SOURCE] != node or rows[slots[slot], TOKEN] != token):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def find_edge(automaton: Automaton, node: int, token: int) -> int:
    # Most nodes have one edge. A first edge is not hashed, which saves a miss in memory.
    edge: int = automaton.rows[node, FIRST_EDGE]
    if edge == NONE or automaton.rows[edge, TOKEN] == token:
        return edge
    if automaton.rows[edge, SIBLING] == NONE:
        return NONE
    edge = automaton.slots[_slot(automaton, node, token)]
    return edge if edge else NONE


@kernel
def _write(automaton: Automaton, row: int, column: int, value: int) -> None:
    if row < automaton.sizes[PROTECTED] and not automaton.journaled[row]:
        entry = automaton.sizes[JOURNALED]
        automaton.sizes[JOURNALED] += 1
        automaton.journaled[row] = True
        automaton.journal[entry, COLUMNS] = row
        for saved in range(COLUMNS):
            automaton.journal[entry, saved] = automaton.rows[row, saved]
    automaton.rows[row, column] = value


@kernel
def add_node(automaton: Automaton, length: int, link: int, count: int) -> int:
    node: int = automaton.sizes[USED]
    automaton.sizes[USED] += 1
    row = automaton.rows[node]
    row[TOKEN] = row[BEST_EDGE] = row[FIRST_EDGE] = NONE
    row[LENGTH], row[LINK], row[COUNT] = length, link, count
    return node


@kernel
def _add_edge(automaton: Automaton, node: int, token: int, target: int) -> int:
    edge: int = automaton.sizes[USED]
    automaton.sizes[USED] += 1
    row = automaton.rows[edge]
    row[TOKEN], row[SOURCE], row[TARGET] = token, node, target
    row[SEEN], row[LATEST_EDGE] = 0, edge
    first = automaton.rows[node, FIRST_EDGE]
    if first == NONE:
        row[SIBLING] = NONE
        _write(automaton, node, FIRST_EDGE, edge)
    else:
        row[SIBLING] = automaton.rows[first, SIBLING]
        _write(automaton, first, SIBLING, edge)
        automaton.slots[_slot(automaton, node, token)] = edge
    return edge


@kernel
def _exact_child(automaton: Automaton, node: int, token: int) -> int:
    """The node whose longest string is `node`'s plus `token`, split off if need be."""
    rows = automaton.rows
    child: int = rows[find_edge(automaton, node, token), TARGET]
    if rows[child, LENGTH] == rows[node, LENGTH] + 1:
        return child
    clone = add_node(automaton, rows[node, LENGTH] + 1, rows[child, LINK], rows[child, COUNT])
    _write(automaton, child, LINK, clone)
    edge = rows[child, FIRST_EDGE]
    while edge != NONE:
        copied = _add_edge(automaton, clone, rows[edge, TOKEN], rows[edge, TARGET])
        rows[copied, SEEN] = rows[edge, SEEN]
        if edge == rows[child, BEST_EDGE]:
            rows[clone, BEST_EDGE] = copied
        if edge == rows[rows[child, FIRST_EDGE], LATEST_EDGE]:
            rows[rows[clone, FIRST_EDGE], LATEST_EDGE] = copied
        edge = rows[edge, SIBLING]
    while node != NONE:
        edge = find_edge(automaton, node, token)
        if rows[edge, TARGET] != child:
            break
        _write(automaton, edge, TARGET, clone)
        node = rows[node, LINK]
    return clone


@kernel
def _grow(automaton: Automaton, last: int, token: int) -> int:
    if find_edge(automaton, last, token) != NONE:
        return _exact_child(automaton, last, token)
    grown = add_node(automaton, automaton.rows[last, LENGTH] + 1, ROOT, 0)
    node = last
    while node != NONE and find_edge(automaton, node, token) == NONE:
        _add_edge(automaton, node, token, grown)
        node = automaton.rows[node, LINK]
    if node != NONE:
        automaton.rows[grown, LINK] = _exact_child(automaton, node, token)
    return grown


@kernel
def suffix_node(automaton: Automaton, node: int, length: int) -> int:
    """The node of the last `length` tokens of `node`'s strings. Also mends a split cursor."""
    rows = automaton.rows
    while node != ROOT and rows[rows[node, LINK], LENGTH] >= length:
        node = rows[node, LINK]
    return node


@kernel
def follow(automaton: Automaton, node: int, length: int, token: int, depth: int) -> tuple[int, int]:
    """Move a cursor over `token`, to the longest suffix below `depth` tokens that occurs."""
    node = suffix_node(automaton, node, length)
    edge = find_edge(automaton, node, token)
    while edge == NONE:
        if node == ROOT:
            return ROOT, 0
        node = automaton.rows[node, LINK]
        length = automaton.rows[node, LENGTH]
        edge = find_edge(automaton, node, token)
    length = min(length + 1, depth - 1)
    return suffix_node(automaton, automaton.rows[edge, TARGET], length), length


@kernel
def append(automaton: Automaton, last: int, cursor: int, token: int, depth: int) -> int:
    """Add `token` to the sequence whose whole text is node `last`, and return the new last node.

    `cursor` is any node on the sequence's end that reaches back as far as the depth needs.
    """
    rows = automaton.rows
    grown = _grow(automaton, last, token)
    node = suffix_node(automaton, cursor, min(rows[last, LENGTH], depth - 1))
    counted = NONE
    automaton.sizes[TOKENS] += 1
    while node != NONE:
        edge = find_edge(automaton, node, token)
        _write(automaton, edge, SEEN, automaton.sizes[TOKENS])
        _write(automaton, rows[node, FIRST_EDGE], LATEST_EDGE, edge)
        child = rows[edge, TARGET]
        if child != counted:
            _write(automaton, child, COUNT, rows[child, COUNT] + 1)
            counted = child
        best = rows[node, BEST_EDGE]
        # Among equally frequent tokens, the latest wins.
        if best == NONE or rows[child, COUNT] >= rows[rows[best, TARGET], COUNT]:
            _write(automaton, node, BEST_EDGE, edge)
        node = rows[node, LINK]
    return grown


@kernel
def add_tokens(automaton: Automaton, place: Place, tokens: Ints, depth: int) -> Place:
    """Go on with a sequence, or from START begin a new one."""
    last, node, length = place
    for token in tokens:
        last = append(automaton, last, node, token, depth)
        node, length = follow(automaton, node, length, token, depth)
    return last, node, length


@kernel
def _is_hashed(rows: Ints, row: int) -> bool:
    return bool(rows[row, TOKEN] != NONE and rows[rows[row, SOURCE], FIRST_EDGE] != row)


@kernel
def rehash(automaton: Automaton) -> None:
    rows = automaton.rows
    for edge in range(automaton.sizes[USED]):
        if _is_hashed(rows, edge):
            automaton.slots[_slot(automaton, rows[edge, SOURCE], rows[edge, TOKEN])] = edge


@kernel
def undo(automaton: Automaton) -> None:
    """Return to the moment when the journal began."""
    rows, sizes = automaton.rows, automaton.sizes
    # Linear probing allows plain deletion in the reverse order of insertion.
    for edge in range(sizes[USED] - 1, sizes[PROTECTED] - 1, -1):
        if _is_hashed(rows, edge):
            automaton.slots[_slot(automaton, rows[edge, SOURCE], rows[edge, TOKEN])] = 0
    for entry in range(sizes[JOURNALED]):
        row = automaton.journal[entry, COLUMNS]
        automaton.journaled[row] = False
        for column in range(COLUMNS):
            rows[row, column] = automaton.journal[entry, column]
    sizes[USED], sizes[PROTECTED], sizes[JOURNALED] = sizes[PROTECTED], 0, 0
