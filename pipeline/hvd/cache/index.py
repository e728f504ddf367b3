"""Owns an automaton's memory: kernels cannot allocate, so room is made here first."""

import numpy as np

from hvd.cache import automaton as kernels
from hvd.cache.automaton import COLUMNS, NONE, PROTECTED, ROWS_PER_TOKEN, USED, Automaton


class Index:
    def __init__(self, capacity: int) -> None:
        self._tokens = self._tokens_before_journal = 0
        self._capacity = max(capacity, 16)
        self.automaton = _allocate(self._capacity)
        kernels.add_node(self.automaton, 0, NONE, 0)

    def make_room(self, tokens: int) -> None:
        """Call before adding tokens. It may replace `automaton`; nodes keep their numbers."""
        self._tokens += tokens
        if self._tokens <= self._capacity:
            return
        self._capacity = self._tokens * 3 // 2
        old = self.automaton
        new = _allocate(self._capacity)._replace(
            sizes=old.sizes, journal=old.journal, journaled=old.journaled
        )
        new.rows[: old.sizes[USED]] = old.rows[: old.sizes[USED]]
        kernels.rehash(new)
        self.automaton = new

    def begin_journal(self) -> None:
        """Record changes from now on, so that `undo` costs no more than they did."""
        used = self.automaton.sizes[USED]
        if len(self.automaton.journaled) < used:
            self.automaton = self.automaton._replace(
                journal=np.empty((used, COLUMNS + 1), np.int32), journaled=np.zeros(used, np.bool_)
            )
        self.automaton.sizes[PROTECTED] = used
        self._tokens_before_journal = self._tokens

    def undo(self) -> None:
        kernels.undo(self.automaton)
        self._tokens = self._tokens_before_journal


def _allocate(tokens: int) -> Automaton:
    # The edges past each node's first are fewer than the tokens, so half the slots stay free.
    return Automaton(
        rows=np.empty((ROWS_PER_TOKEN * tokens + 1, COLUMNS), np.int32),
        slots=np.zeros(1 << (2 * tokens).bit_length(), np.int32),
        sizes=np.zeros(3, np.int64),
        journal=np.empty((0, COLUMNS + 1), np.int32),
        journaled=np.zeros(0, np.bool_),
    )
