"""Takes the allocator along known traces: for its training rows, and to count its cycles."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvd.allocation.growth import LARGEST_TREE
from hvd.allocation.tree_allocator import Allocator, CandidateSources
from hvd.base.tree import Tree
from hvd.cache.automaton import Ints
from hvd.cache.features import Floats
from hvd_train.common.tables import TRACES, shards
from hvd_train.simulation.cycles import Tally


class Predictions(NamedTuple):
    """The target's likeliest tokens at each position of an output."""

    ids: Ints
    probabilities: Floats


class Guides(NamedTuple):
    """A model drafter's tree at each position of an output, and the cost of asking for one."""

    trees: Sequence[Tree]
    cost: float


def read_predictions(output: Path, wanted: Collection[str]) -> dict[str, Predictions]:
    """By request. Logs and servers give none."""
    found = {}
    for path in shards(output / "traces"):
        table = TRACES.read(path, ["id", "top_ids", "top_probs"]).drop_null()
        for row, name in enumerate(table["id"].to_pylist()):
            if name in wanted:
                lists = (table[column][row].values for column in ("top_ids", "top_probs"))
                found[name] = Predictions(
                    *(np.array(rows.flatten()).reshape(len(rows), -1) for rows in lists)
                )
    return found


class TraceCursor:
    """Tells `sources` what live decoding would, but for the rows that the target rejected."""

    def __init__(
        self, sources: CandidateSources, output: Ints, predictions: Predictions | None
    ) -> None:
        self.position = 0
        self._sources = sources
        self._tokens = np.array([sources.lookup.last_token, *output], np.int32)
        self._predictions = predictions

    @property
    def rest(self) -> Ints:
        return self._tokens[self.position + 1 :]

    def commit(self, count: int) -> None:
        rows = slice(self.position, self.position + count)
        if self._predictions:
            ids, probabilities = self._predictions
            self._sources.learn_accepted(self._tokens[rows], ids[rows], probabilities[rows])
        self._sources.lookup.extend(self.rest[:count].tolist())
        self.position += count


def candidate_rows(
    sources: CandidateSources,
    output: Ints,
    predictions: Predictions | None,
    rng: np.random.Generator,
) -> Iterator[tuple[Floats, NDArray[np.bool_]]]:
    """Each position is met once, as a node of a path that is cut at a random depth.

    The depth is drawn without a look at the output, so it tells the predictor nothing of the label.
    """
    walk = TraceCursor(sources, output, predictions)
    while len(walk.rest):
        depth = min(LARGEST_TREE, rng.zipf(1.4))
        features, accepted, covered = sources.along(walk.rest[:depth])
        yield features, accepted
        walk.commit(covered)


def simulate_tree(
    allocator: Allocator,
    sources: CandidateSources,
    output: Ints,
    predictions: Predictions | None,
    guides: Guides | None = None,
) -> Tally:
    walk, tally = TraceCursor(sources, output, predictions), Tally(tokens=len(output))

    def consult(rows: Sequence[int]) -> tuple[dict[int, Tree], float]:
        assert guides
        tally.cost += guides.cost
        return {0: guides.trees[walk.position]}, guides.cost

    is_guided = bool(guides and guides.trees)
    while len(walk.rest):
        tree = allocator.plan({0: sources}, {0: LARGEST_TREE}, consult if is_guided else None)[0]
        tally.cycles += 1
        tally.cache_cycles += tree.source == "cache"
        tally.cost += float(allocator.costs.at(sources.lookup.length)[len(tree) - 1])
        path = tree.path_along(walk.rest[: len(tree)].tolist())
        if is_guided:
            allocator.guidance.trust.learn(sources.work.nodes[: len(tree)], path)
        walk.commit(min(len(path), len(walk.rest)))
    return tally
