"""Token Recycling (Luo et al., 2024): draft what the target last predicted after each token."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hvd.targets.interface import TOP_TOKENS, Block, Scores, top_tokens
from hvd.tree import Tree

# The table remembers another context, so its probabilities are too sure of themselves. Flattening
# them spends the tree on alternatives before depth.
_TRUST = 0.55
_FLATTENING = 0.5


class Successors(NamedTuple):
    """A row per token id, best first. A probability of 0 marks an empty entry."""

    ids: NDArray[np.int32]
    probabilities: NDArray[np.float32]

    @classmethod
    def empty(cls, vocabulary: int) -> Self:
        shape = (vocabulary, TOP_TOKENS)
        return cls(np.zeros(shape, np.int32), np.zeros(shape, np.float32))

    def record(
        self, tokens: Sequence[int], ids: NDArray[np.int32], probabilities: NDArray[np.float32]
    ) -> None:
        """Where a token repeats, its last row stays."""
        self.ids[tokens, : ids.shape[1]] = ids
        self.probabilities[tokens, : ids.shape[1]] = probabilities


class TokenRecycling:
    taps = ()

    def __init__(self, table: Successors, draft_tokens: int) -> None:
        self._table = table
        self._draft_tokens = draft_tokens

    def open(self, remember: bool) -> "TokenRecycling":
        if remember:
            return self
        copy = Successors(self._table.ids.copy(), self._table.probabilities.copy())
        return TokenRecycling(copy, self._draft_tokens)

    def propose(self, tokens: Sequence[int], max_depth: int) -> Tree:
        """Grow the tree likeliest node first."""
        drafted, parents, depths = [tokens[-1]], [-1], [0]
        candidates: list[tuple[float, int, int]] = []  # minus the path's chance, parent, token
        chance = 1.0
        while len(drafted) <= self._draft_tokens:
            if depths[-1] < max_depth:
                ids, probabilities = (rows[drafted[-1]].tolist() for rows in self._table)
                for token, probability in zip(ids, probabilities, strict=True):
                    if probability > 0:
                        step = _TRUST * probability**_FLATTENING
                        heapq.heappush(candidates, (-chance * step, len(drafted) - 1, token))
            if not candidates:
                break
            negated, parent, token = heapq.heappop(candidates)
            chance = -negated
            drafted.append(token)
            parents.append(parent)
            depths.append(depths[parent] + 1)
        return Tree(drafted, parents, "drafter" if len(drafted) > 1 else "none")

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        ids, probabilities = top_tokens(scores.logits)
        # Rejected rows count too, but the accepted path comes last: its context was the true one.
        rows = [*range(len(block.tree)), *path]
        self._table.record([block.tree.tokens[row] for row in rows], ids[rows], probabilities[rows])
