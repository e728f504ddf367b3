"""Finds the nearest earlier occurrences of a token, by the Hamming distance of their keys.

A draft token has no hidden state yet. It borrows the key of the neighbour that offered it.
"""

import math

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import NONE
from hvd.cache.features import Floats, named_columns
from hvd.cache.retrieval.store import (
    KEY_BITS,
    KEY_WORDS,
    KeyBuffer,
    KeyedTokens,
    Keys,
    StateStore,
    buckets_at,
    keyed_tokens_at,
)
from hvd.native.vectors import count_bits

NEIGHBOURS = 16
_MOST_COMPARED = 1024  # the newest stored occurrences of a token
_MOST_OF_REQUEST = 4096
_SHARPNESS = 20  # of the neighbours' vote

# An entry names a row: of the request's own tokens from 0 up, and of the store's from -2 down.
NEIGHBOUR = np.dtype(
    [("entry", np.int64), ("next", np.int64), ("similarity", np.float64), ("vote", np.float64)],
    align=True,
)
RETRIEVAL_FEATURES = (
    "neighbours",
    "nearest_similarity",
    "query_similarity",  # of the neighbour whose key the parent has borrowed
    "retrieved_count",
    "retrieved_share",
    "retrieved_similarity",
    "retrieved_from_request",
)
_AT = named_columns(RETRIEVAL_FEATURES)


class Retrieval:
    """One request's keys. The last is that of its last token."""

    def __init__(self, store: StateStore) -> None:
        self.own, self.store = KeyBuffer(_MOST_OF_REQUEST), store


@kernel
def _similarity(query: Keys, keys: Keys, row: int) -> float:
    distance = 0
    for word in range(KEY_WORDS):
        distance += count_bits(query[word] ^ keys[row, word])
    return 1 - 2 * distance / KEY_BITS


@kernel
def _compare(
    query: Keys, among: KeyedTokens, row: int, entry: int, best: Record, count: int
) -> int:
    """Returns how many neighbours there are now. Among equals, the first one met stays ahead."""
    rank, similarity = count, _similarity(query, among.keys, row)
    if count == len(best) and similarity <= best[count - 1].similarity:
        return count
    if row + 1 == len(among.tokens) or among.tokens[row + 1] == NONE:
        return count
    while rank and similarity > best[rank - 1].similarity:
        if rank < len(best):
            best[rank] = best[rank - 1]
        rank -= 1
    found = best[rank]
    found.entry, found.next, found.similarity = entry, among.tokens[row + 1], similarity
    return min(count + 1, len(best))


@kernel
def find_neighbours(
    own_keys: int, stored_keys: int, cursor: Record, depth: int, best: Record
) -> int:
    """Of the cursor's token and key, in two tables. Returns how many of `best` it has filled."""
    token, entry = cursor.token, cursor.entry
    if entry == NONE:
        return 0
    own, stored = keyed_tokens_at(own_keys), keyed_tokens_at(stored_keys)
    starts, rows = buckets_at(stored_keys)
    query, count = own.keys[entry] if entry >= 0 else stored.keys[-2 - entry], 0
    for row in range(len(own.tokens) - 1, -1, -1):
        if own.tokens[row] == token:
            count = _compare(query, own, row, row, best, count)
    if token + 1 < len(starts):
        first = max(starts[token], starts[token + 1] - _MOST_COMPARED)
        for place in range(starts[token + 1] - 1, first - 1, -1):
            count = _compare(query, stored, rows[place], -2 - rows[place], best, count)
    total = 0.0
    for rank in range(count):
        if depth:  # a borrowed key finds itself, so the root's true key has a say too
            row = best[rank].entry
            keys, row = (own.keys, row) if row >= 0 else (stored.keys, -2 - row)
            before = _similarity(own.keys[len(own.keys) - 1], keys, max(0, row - depth))
            best[rank].similarity = (best[rank].similarity + before) / 2
        best[rank].vote = math.exp(_SHARPNESS * best[rank].similarity)
        total += best[rank].vote
    for rank in range(count):
        best[rank].vote /= total
    return count


@kernel
def _as_feature(similarity: float) -> float:
    """The network takes log(1 + x), which would blur the high similarities that matter most."""
    return math.expm1(4 * max(0.0, similarity))


@kernel
def describe_retrieved(out: Floats, neighbours: Record, cursor: Record, candidate: Record) -> None:
    """Also gives the candidate a key: at worst, that of whatever followed the nearest neighbour."""
    candidate.entry, candidate.similarity = cursor.entry, 0.0
    if cursor.entry == NONE:
        return
    out[_AT.neighbours] = len(neighbours)
    out[_AT.query_similarity] = _as_feature(cursor.similarity)
    nearest = own = 0.0
    for rank in range(len(neighbours)):
        neighbour = neighbours[rank]
        following = neighbour.entry + (1 if neighbour.entry >= 0 else -1)
        if neighbour.next == candidate.token:
            if neighbour.similarity > own:
                candidate.entry, own = following, neighbour.similarity
            out[_AT.retrieved_count] += 1
            out[_AT.retrieved_share] += neighbour.vote
            out[_AT.retrieved_from_request] += neighbour.entry >= 0
        elif rank == 0:
            candidate.entry = following
        nearest = max(nearest, neighbour.similarity)
    candidate.similarity = own
    out[_AT.nearest_similarity], out[_AT.retrieved_similarity] = (
        _as_feature(nearest),
        _as_feature(own),
    )
    out[_AT.retrieved_share] = _as_feature(out[_AT.retrieved_share])
