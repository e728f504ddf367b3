"""Owns an automaton's memory: kernels cannot allocate, so room is made here first."""

import numpy as np

from hvd.cache import automaton as kernels
from hvd.cache.automaton import (
    CAPACITY,
    COLUMNS,
    NONE,
    PROTECTED,
    ROWS_PER_TOKEN,
    TOKENS,
    USED,
    Automaton,
)
from hvd.native.arrays import ArrayTable


class Index:
    def __init__(self, capacity: int) -> None:
        self._tokens_before_journal = 0
        self.automaton = _allocate(max(capacity, 16))
        self.table = ArrayTable(*self.automaton)
        kernels.add_node(self.automaton, 0, NONE, 0)

    def make_room(self, tokens: int) -> None:
        """Call before adding tokens. It may replace `automaton`; nodes keep their numbers."""
        old = self.automaton
        if (needed := int(old.sizes[TOKENS]) + tokens) <= old.sizes[CAPACITY]:
            return
        old.sizes[CAPACITY] = capacity = needed * 3 // 2
        new = _allocate(capacity)._replace(
            sizes=old.sizes, journal=old.journal, journaled=old.journaled
        )
        new.rows[: old.sizes[USED]] = old.rows[: old.sizes[USED]]
        kernels.rehash(new)
        self._replace(new)

    def begin_journal(self) -> None:
        """Record changes from now on, so that `undo` costs no more than they did."""
        used = self.automaton.sizes[USED]
        if len(self.automaton.journaled) < used:
            rows = used * 5 // 4
            journal, journaled = np.empty((rows, COLUMNS + 1), np.int32), np.zeros(rows, np.bool_)
            self._replace(self.automaton._replace(journal=journal, journaled=journaled))
        self.automaton.sizes[PROTECTED] = used
        self._tokens_before_journal = self.automaton.sizes[TOKENS]

    def undo(self) -> None:
        kernels.undo(self.automaton)
        self.automaton.sizes[TOKENS] = self._tokens_before_journal

    def _replace(self, automaton: Automaton) -> None:
        self.automaton = automaton
        self.table.point_at(*automaton)


def _allocate(tokens: int) -> Automaton:
    # The edges past each node's first are fewer than the tokens, so half the slots stay free.
    return Automaton(
        rows=np.empty((ROWS_PER_TOKEN * tokens + 1, COLUMNS), np.int32),
        slots=np.zeros(1 << (2 * tokens).bit_length(), np.int32),
        sizes=np.array([0, 0, 0, 0, tokens], np.int64),
        journal=np.empty((0, COLUMNS + 1), np.int32),
        journaled=np.zeros(0, np.bool_),
    )
