"""Describes the candidates along a known output, as a growing draft would meet them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hvd.base.constants import LARGEST_TREE
from hvd.base.jit import Record, kernel
from hvd.cache.automaton import NONE, Ints
from hvd.cache.candidates import (
    CANDIDATE,
    CANDIDATE_FEATURES,
    FEATURE_ROW,
    POSITION,
    SCRATCH,
    find_candidates,
    start_draft,
    take_candidate,
)
from hvd.cache.features import Floats
from hvd.cache.offering import MOST_CANDIDATES
from hvd.cache.retrieval.store import KeyedTokens
from hvd.cache.sources import NO_OFFERS, CandidateSources, note_confidence, observe
from hvd.native.logits import Predictions
from hvd_train.replay.offers import Offers
from hvd_train.simulation.cursor import settled


def candidate_rows(
    sources: CandidateSources,
    output: Ints,
    known: Predictions | None,
    rng: np.random.Generator,
    states: KeyedTokens | None = None,
    offers: Offers = (),
) -> Iterator[tuple[Floats, np.ndarray]]:
    """Each position is met once, as a node of a path that is cut at a random depth.

    The depth is drawn without a look at the output, so it tells the predictor nothing of the label.
    """
    tokens, at, along = [sources.lookup.last_token, *output.tolist()], 0, PathReader()
    while at < len(output):
        path = output[at : at + min(LARGEST_TREE, rng.zipf(1.4))]
        features, accepted, covered = along(sources, path, offers[at] if offers else NO_OFFERS)
        yield features, accepted
        first, at = at, at + covered
        sources.lookup.extend(output[first:at].tolist())
        if states and sources.retrieval:
            sources.retrieval.own.extend(settled(states, len(output), first, at))
        if known:
            for row in range(first, at):
                after = known.ids[row], known.probabilities[row]
                observe(sources.address, tokens[row], *after, True, False)
            note_confidence(sources.address, tokens[at], *after)


class PathReader:
    def __init__(self) -> None:
        self._features = np.empty((LARGEST_TREE * MOST_CANDIDATES, FEATURE_ROW), np.float32)
        self._accepted = np.empty(len(self._features), np.bool_)
        self._work = (
            np.zeros(1, POSITION),
            np.zeros(MOST_CANDIDATES, CANDIDATE),
            np.zeros(1, SCRATCH),
        )

    def __call__(
        self, sources: CandidateSources, path: Ints, offers: np.ndarray = NO_OFFERS
    ) -> tuple[Floats, np.ndarray, int]:
        """Each candidate's features and whether it is right, and how much of `path` they cover."""
        given = sources.address, np.array(path, np.int32), np.ascontiguousarray(offers)
        rows, covered = _describe_path(*given, self._features, self._accepted, *self._work)
        features = self._features[:rows, : len(CANDIDATE_FEATURES)]
        return features.copy(), self._accepted[:rows].copy(), covered


@kernel
def _describe_path(
    sources: int,
    path: Ints,
    offers: Record,
    features: Floats,
    accepted: Any,
    positions: Record,
    found: Record,
    scratches: Record,
) -> tuple[int, int]:
    start_draft(positions, sources)
    position, scratch, rows, wanted = positions[0], scratches[0], 0, (0.0, True)
    for depth in range(len(path)):
        count = find_candidates(position, sources, offers, wanted, found, features[rows:], scratch)
        right = NONE
        for number in range(count):
            accepted[rows + number] = found[number].token == path[depth]
            right = number if accepted[rows + number] else right
        rows += count
        if right == NONE:
            return rows, depth + 1
        take_candidate(position, position, sources, found[right], scratch)
    return rows, len(path)
