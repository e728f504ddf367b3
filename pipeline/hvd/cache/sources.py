"""One request's sources of candidates: both indexes, retrieval and the target's predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.base.tree import OFFER
from hvd.cache.automaton import NONE, Ints
from hvd.cache.candidates import (
    CANDIDATE,
    CANDIDATE_FEATURES,
    MOST_CANDIDATES,
    CacheView,
    find_candidates,
    start_draft,
    take_candidate,
)
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.retrieval.search import Retrieval
from hvd.cache.retrieval.store import StateStore
from hvd.cache.successors import Successors, blend_in
from hvd.cache.suffix_cache import Lookup
from hvd.native.logits import Predictions

# How far a new prediction replaces what is known. A rejected node's context was not the true one.
_RECENT_WEIGHT, _LASTING_WEIGHT = 0.5, 0.1
NO_OFFERS = np.zeros(0, OFFER)


class CandidateSources:
    def __init__(
        self,
        lookup: Lookup,
        lasting: Successors,
        token_classes: TokenClasses,
        retrieval: Retrieval | None = None,
    ) -> None:
        self.lookup = lookup
        self.retrieval = retrieval or Retrieval(StateStore(most_tokens=0))
        self._lasting, self._recent = lasting, Successors.empty(len(lasting.ids))
        self._token_classes = token_classes
        self._confidence = 0.0

    def view(self, offers: np.ndarray = NO_OFFERS) -> CacheView:
        tables = self._lasting, self._recent, self._confidence, self._token_classes
        return CacheView(*self.lookup.position(), *tables, self.retrieval.view(), offers)

    def observe(
        self, tokens: Sequence[int], predictions: Predictions, path: Sequence[int], lasts: bool
    ) -> None:
        """Take in the predictions after each verified token, once the look-up has moved on."""
        nodes = [*(node for node in range(len(tokens)) if node not in path), *path]
        ids, probabilities = predictions.rows(nodes)
        rows = np.array(tokens, np.int32)[nodes], ids, probabilities
        is_accepted = np.zeros(len(nodes), np.float32)
        is_accepted[-len(path) :] = 1
        blend_in(self._recent, *rows, _RECENT_WEIGHT * is_accepted)
        if lasts:
            blend_in(self._lasting, *rows, _LASTING_WEIGHT * is_accepted)
        # A sampled token need not be the likeliest. The list's last bounds any that it lacks.
        known = dict(zip(ids[-1].tolist(), probabilities[-1].tolist(), strict=True))
        self._confidence = known.get(self.lookup.last_token, min(known.values()))

    def along(self, path: Ints, offers: np.ndarray = NO_OFFERS) -> tuple[Floats, np.ndarray, int]:
        """Each candidate's features and whether it is right, and how much of `path` they cover."""
        features = np.empty((len(path) * MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32)
        found, accepted = np.empty(MOST_CANDIDATES, CANDIDATE), np.empty(len(features), np.bool_)
        view, cursors = self.view(offers), self.lookup.state["cursor"].copy()
        rows, covered = _describe_path(view, cursors, path, found, features, accepted)
        return features[:rows].copy(), accepted[:rows].copy(), covered


@kernel
def _describe_path(
    view: CacheView, cursors: Record, path: Ints, found: Record, features: Floats, accepted: Any
) -> tuple[int, int]:
    start_draft(cursors, view)
    cursor, rows = cursors[0], 0
    for depth in range(len(path)):
        count, right = find_candidates(cursor, depth, view, found, features[rows:]), NONE
        for number in range(count):
            accepted[rows + number] = found[number].token == path[depth]
            right = number if accepted[rows + number] else right
        rows += count
        if right == NONE:
            return rows, depth + 1
        take_candidate(cursor, view, found[right])
    return rows, len(path)
