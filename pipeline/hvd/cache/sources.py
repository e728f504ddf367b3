"""One request's sources of candidates: its look-up, retrieval and the target's predictions."""

from typing import Any

import numpy as np

from hvd.base.jit import Record, kernel, view_kernel
from hvd.base.tree import OFFER
from hvd.cache.automaton import Ints
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.retrieval.search import Retrieval
from hvd.cache.state import STATE
from hvd.cache.successors import Successors, blend_into_row
from hvd.cache.suffix_cache import Lookup
from hvd.native.arrays import ArrayTable, matrix_in, vector_in
from hvd.native.logits import TOP_TOKENS

# How far a new prediction replaces what is known. A rejected node's context was not the true one.
_RECENT_WEIGHT, _LASTING_WEIGHT = 0.5, 0.1
_RECENT_ROWS = 4096  # a token takes the row of its remainder, and drives out any other
NO_OFFERS = np.zeros(0, OFFER)

_NOTES = np.dtype(
    [
        ("confidence", np.float64),  # the probability of the last committed token, or 0 if unknown
        ("own_keys", np.int64),  # this and the next are addresses of tables, or 0 without retrieval
        ("stored_keys", np.int64),
    ],
    align=True,
)
_STATE, _NOTED, _CLASSES, _OWNERS, _LASTING = range(5)
_RECENT = _LASTING + len(Successors._fields)


class CandidateSources:
    """Kernels know it by its `address`."""

    def __init__(
        self,
        lookup: Lookup,
        lasting: Successors,  # what the target predicted after each token, before this request
        token_classes: TokenClasses,
        retrieval: Retrieval | None = None,
    ) -> None:
        self.lookup, self.retrieval, notes = lookup, retrieval, np.zeros(1, _NOTES)
        if retrieval:
            notes["own_keys"] = retrieval.own.table.address
            notes["stored_keys"] = retrieval.store.table.address
        owners, recent = np.zeros(_RECENT_ROWS, np.int32), Successors.empty(_RECENT_ROWS)
        self._table = ArrayTable(lookup.state, notes, token_classes, owners, *lasting, *recent)
        self.address = self._table.address


@kernel
def state_of(sources: int) -> Record:
    return vector_in(sources, _STATE, STATE)[0]


@kernel
def notes_of(sources: int) -> Record:
    return vector_in(sources, _NOTED, _NOTES)[0]


@view_kernel
def classes_of(sources: int) -> Any:
    return vector_in(sources, _CLASSES, np.uint8)


@kernel
def _row(sources: int, table: int, token: int) -> tuple[Ints, Floats]:
    ids = matrix_in(sources, table, np.int32, TOP_TOKENS)
    row = min(token, len(ids) - 1)  # a tokenizer may outnumber its model
    return ids[row], matrix_in(sources, table + 1, np.float32, TOP_TOKENS)[row]


@kernel
def lasting_after(sources: int, token: int) -> tuple[Ints, Floats]:
    return _row(sources, _LASTING, token)


@kernel
def recent_after(sources: int, token: int) -> tuple[Ints, Floats]:
    """What the target has predicted after the token in this request."""
    ids, probabilities = _row(sources, _RECENT, token % _RECENT_ROWS)
    known = TOP_TOKENS * (vector_in(sources, _OWNERS, np.int32)[token % _RECENT_ROWS] == token + 1)
    return ids[:known], probabilities[:known]


@kernel
def observe(
    sources: int, token: int, ids: Ints, probabilities: Floats, is_accepted: bool, lasts: bool
) -> None:
    """Takes in the target's predictions after a verified token."""
    owners, row = vector_in(sources, _OWNERS, np.int32), token % _RECENT_ROWS
    known_ids, known = _row(sources, _RECENT, row)
    if owners[row] != token + 1:
        owners[row] = token + 1
        for rank in range(TOP_TOKENS):
            known[rank] = 0
    blend_into_row(known_ids, known, ids, probabilities, _RECENT_WEIGHT * is_accepted)
    if lasts:
        known_ids, known = lasting_after(sources, token)
        blend_into_row(known_ids, known, ids, probabilities, _LASTING_WEIGHT * is_accepted)


@kernel
def note_confidence(sources: int, token: int, ids: Ints, probabilities: Floats) -> None:
    """A sampled token need not be the likeliest. The list's last bounds any that it lacks."""
    confidence = probabilities[len(ids) - 1]
    for rank in range(len(ids)):
        if ids[rank] == token:
            confidence = probabilities[rank]
    notes_of(sources).confidence = confidence
