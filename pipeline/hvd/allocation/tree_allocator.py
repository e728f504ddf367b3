"""The method hvd_tree: fills each pass with the tokens that are likeliest to be accepted."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.context import LearnedState
from hvd.allocation.costs import PassCosts
from hvd.allocation.drafter_budget import Guidance
from hvd.allocation.growth import GUIDE, NO_CORRECTION, Growth, Workspace, describe_path, grow
from hvd.base.tree import Source, Tree
from hvd.bundle.mlp import Network
from hvd.cache.automaton import Ints
from hvd.cache.candidates import CANDIDATE_FEATURES, MOST_CANDIDATES, Tables, record_predictions
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import Lookup
from hvd.drafters.interface import Drafter
from hvd.native.logits import top_tokens
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores

# How far a new prediction replaces what is known. A rejected node's context was not the true one.
_ACCEPTED_WEIGHT, _REJECTED_WEIGHT, _LASTING_WEIGHT = 0.5, 0.0, 0.1
_NO_GUIDE = np.zeros(0, GUIDE)
_SOURCES: tuple[Source, ...] = ("drafter", "cache")

# Gives a model drafter's trees for some rows, and what each of them cost.
Consult = Callable[[Sequence[int]], tuple[Mapping[int, Tree], float]]


class CandidateSources:
    """One request's candidates. Live decoding and replay both go through it."""

    def __init__(self, lookup: Lookup, lasting: Successors, token_classes: TokenClasses) -> None:
        self.lookup = lookup
        self.work = Workspace.empty()
        self.correction = NO_CORRECTION
        self._lasting, self._recent = lasting, Successors.empty(len(lasting.ids))
        self.tables = Tables(*lasting, *self._recent, np.zeros(1, np.float32), token_classes)

    def learn(self, tokens: Ints, ids: Ints, probabilities: Floats, weights: Floats) -> None:
        """Take in the target's predictions after `tokens`. The last one gave the newest token."""
        record_predictions(*self._recent, tokens, ids, probabilities, weights)
        self.tables.confidence[0] = probabilities[-1, 0]

    def learn_accepted(self, tokens: Ints, ids: Ints, probabilities: Floats) -> None:
        self.learn(tokens, ids, probabilities, np.full(len(tokens), _ACCEPTED_WEIGHT, np.float32))

    def observe(
        self, tokens: Ints, ids: Ints, probabilities: Floats, path: Sequence[int], lasts: bool
    ) -> None:
        """Take in a verified tree: its tokens, the predictions after each, and the true path."""
        nodes = [*(node for node in range(len(tokens)) if node not in path), *path]
        rows = tokens[nodes], ids[nodes], probabilities[nodes]
        weights = np.full(len(nodes), _REJECTED_WEIGHT, np.float32)
        weights[-len(path) :] = _ACCEPTED_WEIGHT
        self.learn(*rows, weights)
        if lasts:
            weights[-len(path) :] = _LASTING_WEIGHT
            record_predictions(self._lasting.ids, self._lasting.probabilities, *rows, weights)

    def along(self, path: Ints) -> tuple[Floats, np.ndarray, int]:
        """Each candidate's features and whether it is right, and how much of `path` they cover."""
        features = np.empty((len(path) * MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32)
        accepted = np.empty(len(features), np.bool_)
        rows, covered = describe_path(
            *self.lookup.position(), self.tables, path, self.work, features, accepted
        )
        return features[:rows].copy(), accepted[:rows].copy(), covered


@dataclass(frozen=True)
class Allocator:
    network: Network
    token_classes: TokenClasses
    costs: PassCosts
    branches: bool = True
    helper: Drafter | None = None  # a model drafter, whose tree joins the candidates
    guidance: Guidance = field(default_factory=Guidance)

    @property
    def taps(self) -> Sequence[int]:
        return self.helper.taps if self.helper else ()

    def open(self, rows: int, lessons: LearnedState) -> "Allocation":
        guidance = lessons.guidance if lessons.learns else Guidance()
        return Allocation(replace(self, guidance=guidance), rows, lessons)

    def plan(
        self,
        sources: Mapping[int, CandidateSources],
        depths: Mapping[int, int],
        consult: Consult | None,
    ) -> dict[int, Tree]:
        """Each tree grows as if all others were its size. Then they share the budget."""
        contexts = {row: each.lookup.length for row, each in sources.items()}
        costs = {row: self.costs.at(context, len(sources)) for row, context in contexts.items()}
        trees = {row: self._grow(sources[row], costs[row], depths[row]) for row in sources}
        alone = {row: sum(tree.chances) for row, tree in trees.items()} if consult else {}
        asking = [row for row in alone if depths[row] and self.guidance.ledger.affords(alone[row])]
        if consult and asking:
            guides, spent = consult(asking)
            for row, guide in guides.items():
                cost, per_token = costs[row], costs[row][len(trees[row]) - 1] / alone[row]
                tree = trees[row] = self._grow(sources[row], cost + spent, depths[row], guide)
                saved = sum(tree.chances) * per_token - cost[len(tree) - 1] - spent
                self.guidance.ledger.book(alone[row], saved / cost[0])
        return fit_budget(trees, contexts, self.costs) if len(trees) > 1 else trees

    def _grow(
        self, sources: CandidateSources, costs: Floats, depth: int, guide: Tree | None = None
    ) -> Tree:
        guiding = _NO_GUIDE if guide is None else _as_records(guide)
        trust = self.guidance.trust.weights
        growth = Growth(costs, depth, self.branches, guiding, trust, sources.correction)
        size = grow(*sources.lookup.position(), sources.tables, self.network, growth, sources.work)
        tokens, parents, chances, cached = (
            sources.work.nodes[name][:size].tolist()
            for name in ("token", "parent", "chance", "is_cached")
        )
        by_node = [_SOURCES[is_cached] for is_cached in cached]
        return Tree(tokens, parents, "cache" if size > 1 else "none", chances, by_node)


def _as_records(guide: Tree) -> np.ndarray:
    chances = np.maximum(np.nan_to_num(guide.chances), 1e-30)
    steps = chances / chances[guide.parents]
    return np.array(list(zip(guide.tokens, guide.parents, steps, strict=True)), GUIDE)


class Allocation:
    """The rows of one session. The loop sees a drafter."""

    def __init__(self, allocator: Allocator, rows: int, lessons: LearnedState) -> None:
        self._allocator = allocator
        self._lasting = lessons.successors
        self._learns = lessons.learns
        self._helping = allocator.helper.open(rows, lessons) if allocator.helper else None
        self._sources: dict[int, CandidateSources] = {}

    def start(self, row: int, shared: int) -> None:
        self._sources.pop(row, None)
        if self._helping:
            self._helping.start(row, shared)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        allocator, helping = self._allocator, self._helping
        for row, request in requests.items():
            if row not in self._sources:
                assert request.lookup
                self._sources[row] = CandidateSources(
                    request.lookup, self._lasting, allocator.token_classes
                )

        def consult(rows: Sequence[int]) -> tuple[Mapping[int, Tree], float]:
            assert helping
            started = time.perf_counter()
            guides = helping.propose({row: requests[row] for row in rows})
            return guides, (time.perf_counter() - started) / len(rows)

        sources = {row: self._sources[row] for row in requests}
        depths = {row: request.room for row, request in requests.items()}
        return allocator.plan(sources, depths, consult if helping else None)

    def observe(self, row: int, block: Block, scores: Scores, path: Sequence[int]) -> None:
        sources, size = self._sources[row], len(block.tree)
        tokens = np.array(block.tree.tokens, np.int32)
        sources.observe(tokens, *top_tokens(scores.logits), path, self._learns)
        if self._helping:
            self._helping.observe(row, block, scores, path)
            self._allocator.guidance.trust.learn(sources.work.nodes[:size], list(path))
