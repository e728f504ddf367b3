"""One request's sources of candidate tokens: both indexes, and the target's predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import Ints
from hvd.cache.candidates import CANDIDATE_FEATURES, MOST_CANDIDATES, CacheView, find_candidates
from hvd.cache.cursor import suppose
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.successors import Successors, blend_in
from hvd.cache.suffix_cache import Lookup
from hvd.native.logits import Predictions

# How far a new prediction replaces what is known. A rejected node's context was not the true one.
_RECENT_WEIGHT, _LASTING_WEIGHT = 0.5, 0.1


class CandidateSources:
    def __init__(self, lookup: Lookup, lasting: Successors, token_classes: TokenClasses) -> None:
        self.lookup = lookup
        self._lasting, self._recent = lasting, Successors.empty(len(lasting.ids))
        self._token_classes = token_classes
        self._confidence = 0.0

    def view(self) -> CacheView:
        tables = self._lasting, self._recent, self._confidence, self._token_classes
        return CacheView(*self.lookup.position(), *tables)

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

    def along(self, path: Ints) -> tuple[Floats, np.ndarray, int]:
        """Each candidate's features and whether it is right, and how much of `path` they cover."""
        features = np.empty((len(path) * MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32)
        tokens, accepted = np.empty(MOST_CANDIDATES, np.int32), np.empty(len(features), np.bool_)
        cursors = self.lookup.state["cursor"].copy()
        rows, covered = _describe_path(self.view(), cursors, path, tokens, features, accepted)
        return features[:rows].copy(), accepted[:rows].copy(), covered


@kernel
def _describe_path(
    view: CacheView, cursors: Record, path: Ints, tokens: Ints, features: Floats, accepted: Any
) -> tuple[int, int]:
    cursor, rows = cursors[0], 0
    for depth in range(len(path)):
        count, found = find_candidates(cursor, depth, view, tokens, features[rows:], 0), False
        for number in range(count):
            accepted[rows + number] = tokens[number] == path[depth]
            found |= tokens[number] == path[depth]
        rows += count
        if not found:
            return rows, depth + 1
        suppose(cursor, view.request, view.shared, path[depth], view.index_depth)
    return rows, len(path)
