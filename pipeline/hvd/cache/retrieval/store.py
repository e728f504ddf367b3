"""Earlier tokens, each with a key: the signs of the hidden states from which the target chose it.

Signs need no training, ignore the few huge units that many models have, and fit a cache line.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hvd.base.jit import kernel
from hvd.cache.automaton import NONE, Ints
from hvd.native.arrays import ArrayTable, matrix_in, vector_in

KEY_BITS, KEY_WORDS = 512, 8
MOST_STORED = 2**17  # tokens
MOST_OF_PROMPT = 1024  # its last tokens get keys
_KEPT_WHEN_FULL = 0.75

Keys = NDArray[np.int64]


class KeyedTokens(NamedTuple):
    """The token NONE ends a sequence."""

    tokens: Ints
    keys: Keys

    @classmethod
    def joined(cls, sequences: Iterable[Self] = ()) -> Self:
        tokens, keys = [np.empty(0, np.int32)], [np.empty((0, KEY_WORDS), np.int64)]
        for sequence in sequences:
            tokens += [sequence.tokens, np.array([NONE], np.int32)]
            keys += [sequence.keys, np.zeros((1, KEY_WORDS), np.int64)]
        return cls(np.concatenate(tokens), np.concatenate(keys))

    def rows(self, which: slice) -> "KeyedTokens":
        return KeyedTokens(self.tokens[which], self.keys[which])

    def last(self, count: int) -> "KeyedTokens":
        return self.rows(slice(max(0, len(self.tokens) - count), None))


class Buckets(NamedTuple):
    """The rows of token t, oldest first, are `rows[starts[t] : starts[t + 1]]`."""

    starts: Ints
    rows: Ints


_NO_BUCKETS = Buckets(np.empty(0, np.int32), np.empty(0, np.int32))


class KeyBuffer:
    """Holds the newest tokens only."""

    def __init__(self, capacity: int) -> None:
        keys = np.empty((capacity, KEY_WORDS), np.int64)
        self._room = KeyedTokens(np.empty(capacity, np.int32), keys)
        self.held = self._room.rows(slice(0))
        # Its tokens and keys, and in a store its buckets.
        self.table = ArrayTable(*self.held, *_NO_BUCKETS)

    def extend(self, new: KeyedTokens) -> None:
        capacity, start = len(self._room.tokens), len(self.held.tokens)
        if start + len(new.tokens) > capacity:
            new = new.last(capacity)
            start = max(0, int(capacity * _KEPT_WHEN_FULL) - len(new.tokens))
            self._write(0, self.held.last(start))
        self._write(start, new)

    def _write(self, start: int, new: KeyedTokens) -> None:
        end = start + len(new.tokens)
        self._room.tokens[start:end], self._room.keys[start:end] = new
        self.held = self._room.rows(slice(end))
        self.table.point_at(*self.held, *_NO_BUCKETS)


class StateStore(KeyBuffer):
    """Finished outputs, which all of a tenant's requests search."""

    def __init__(self, first: KeyedTokens | None = None, most_tokens: int = MOST_STORED) -> None:
        super().__init__(min(most_tokens, MOST_STORED))
        self.extend(first or KeyedTokens.joined())

    def extend(self, new: KeyedTokens) -> None:
        super().extend(new)
        tokens = self.held.tokens
        starts = np.zeros(tokens.max(initial=0) + 3, np.int32)
        self.buckets = Buckets(starts, np.empty(len(tokens), np.int32))
        _sort(tokens, self.buckets)
        self.table.point_at(*self.held, *self.buckets)


@kernel
def keyed_tokens_at(table: int) -> KeyedTokens:
    return KeyedTokens(vector_in(table, 0, np.int32), matrix_in(table, 1, np.int64, KEY_WORDS))


@kernel
def buckets_at(table: int) -> Buckets:
    return Buckets(vector_in(table, 2, np.int32), vector_in(table, 3, np.int32))


@kernel
def _sort(tokens: Ints, buckets: Buckets) -> None:
    """By counting, which is fast enough to do again after every request."""
    starts, rows = buckets
    for token in tokens:
        starts[token + 2] += token != NONE
    for token in range(1, len(starts)):
        starts[token] += starts[token - 1]
    for row, token in enumerate(tokens):
        if token != NONE:
            rows[starts[token + 1]] = row
            starts[token + 1] += 1
