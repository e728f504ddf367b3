"""The method hvd_tree: fills each pass with the tokens that are likeliest to be accepted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hvd.cache.automaton import Ints
from hvd.cache.candidates import CANDIDATE_FEATURES, MOST_CANDIDATES, Memory, record_predictions
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.growth import Workspace, describe_path, grow
from hvd.cache.mlp import Network
from hvd.cache.suffix_cache import Lookup
from hvd.drafters.recycling import Successors
from hvd.targets.interface import Block, Scores, top_tokens
from hvd.tree import Tree

# How far a new prediction replaces what is known. A rejected row's context was not the true one.
_ACCEPTED_WEIGHT, _REJECTED_WEIGHT, _LASTING_WEIGHT = 0.5, 0.0, 0.1


class Sources:
    """One request's candidates. Live decoding and replay both go through it."""

    def __init__(self, lookup: Lookup, lasting: Successors, token_classes: TokenClasses) -> None:
        self.lookup = lookup
        self.work = Workspace.empty()
        self._recent = Successors.empty(len(lasting.ids))
        self.memory = Memory(*lasting, *self._recent, np.zeros(1, np.float32), token_classes)

    def learn(self, tokens: Ints, ids: Ints, probabilities: Floats, weights: Floats) -> None:
        """Take in the target's predictions after `tokens`. The last one gave the newest token."""
        record_predictions(*self._recent, tokens, ids, probabilities, weights)
        self.memory.confidence[0] = probabilities[-1, 0]

    def learn_accepted(self, tokens: Ints, ids: Ints, probabilities: Floats) -> None:
        self.learn(tokens, ids, probabilities, np.full(len(tokens), _ACCEPTED_WEIGHT, np.float32))

    def along(self, path: Ints) -> tuple[Floats, np.ndarray, int]:
        """Each candidate's features and whether it is right, and how much of `path` they cover."""
        features = np.empty((len(path) * MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32)
        accepted = np.empty(len(features), np.bool_)
        rows, covered = describe_path(
            *self.lookup.position(), self.memory, path, self.work, features, accepted
        )
        return features[:rows].copy(), accepted[:rows].copy(), covered


@dataclass(frozen=True)
class Allocator:
    network: Network
    token_classes: TokenClasses
    lasting: Successors
    costs: Callable[[int], Floats]  # of a pass, by the context's length, then by its draft tokens
    branches: bool = True

    def open(self, lookup: Lookup, remember: bool) -> "Allocation":
        return Allocation(self, Sources(lookup, self.lasting, self.token_classes), remember)


class Allocation:
    """One request. The loop sees a drafter."""

    def __init__(self, allocator: Allocator, sources: Sources, remember: bool) -> None:
        self.sources = sources
        self._allocator = allocator
        self._remember = remember

    def propose(self, tokens: Sequence[int], max_depth: int) -> Tree:
        allocator, sources = self._allocator, self.sources
        size = grow(
            *sources.lookup.position(),
            sources.memory,
            allocator.network,
            allocator.costs(sources.lookup.length),
            max_depth,
            allocator.branches,
            sources.work,
        )
        drafted, parents, _, chances = zip(*sources.work.nodes[:size].tolist(), strict=True)
        return Tree(drafted, parents, "cache" if size > 1 else "none", chances)

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        rows = [*(row for row in range(len(block.tree)) if row not in path), *path]
        tokens = np.array(block.tree.tokens, np.int32)[rows]
        ids, probabilities = top_tokens(scores.logits)
        ids, probabilities = ids[rows], probabilities[rows]
        weights = np.full(len(rows), _REJECTED_WEIGHT, np.float32)
        weights[-len(path) :] = _ACCEPTED_WEIGHT
        self.sources.learn(tokens, ids, probabilities, weights)
        if self._remember:
            weights[-len(path) :] = _LASTING_WEIGHT
            record_predictions(*self._allocator.lasting, tokens, ids, probabilities, weights)
