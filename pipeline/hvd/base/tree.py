"""Drafts. A draft is a tree, and a chain is a tree without branches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

# "recycling" is the table of the target's own predictions, and "text" the text model.
# Only a whole tree can be "merged".
Source = Literal["none", "cache", "recycling", "text", "drafter", "merged"]
DRAFT_SOURCES: tuple[Source, ...] = ("cache", "drafter", "recycling", "text")
# A token that a drafter offers after another, with its probability there.
OFFER = np.dtype([("token", np.int64), ("parent", np.int64), ("step", np.float64)], align=True)


@dataclass(frozen=True)
class Tree:
    """Node 0, the root, is the last committed token. A parent comes before its children."""

    tokens: Sequence[int]
    parents: Sequence[int]
    source: Source = "none"
    chances: Sequence[float] = ()  # that each node is reached, by its drafter's estimate
    sources: Sequence[Source] = ()  # of each node, in a merged tree
    signals: Any = None  # a row for each node, from which a calibrator computed its chance
    pool: Any = None  # the offers, root first, of which a drafter kept these as the best

    @classmethod
    def chain(
        cls,
        root: int,
        draft: Sequence[int] = (),
        source: Source = "none",
        steps: Sequence[float] = (),
    ) -> Self:
        """`steps` are each token's chance, given the one before."""
        chances = np.cumprod([1.0, *steps]).tolist() if len(steps) == len(draft) else ()
        return cls([root, *draft], range(-1, len(draft)), source if draft else "none", chances)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    @property
    def steps(self) -> NDArray[np.float64]:
        """Each node's chance, given its parent. A drafter's overflow counts as no chance."""
        chances = np.maximum(np.nan_to_num(self.chances), 1e-30)
        return np.asarray(chances / chances[[0, *self.parents[1:]]])

    @property
    def offers(self) -> np.ndarray:
        """All that its drafter has found, root first. A parent comes before its children."""
        if self.pool is not None:
            return np.asarray(self.pool)
        return np.array([*zip(self.tokens, self.parents, self.steps, strict=True)], OFFER)

    def source_of(self, node: int) -> Source:
        return self.sources[node] if self.sources else self.source

    def ancestry(self) -> NDArray[np.bool_]:
        """Entry [i, j] says whether node j is node i or one of its ancestors."""
        sees = np.eye(len(self), dtype=np.bool_)
        for node in range(1, len(self)):
            sees[node] |= sees[self.parents[node]]
        return sees

    def child(self, node: int, token: int) -> int | None:
        for other in range(node + 1, len(self)):
            if self.parents[other] == node and self.tokens[other] == token:
                return other
        return None

    def path_along(self, continuation: Iterable[int]) -> list[int]:
        path = [0]
        for token in continuation:
            if (child := self.child(path[-1], token)) is None:
                break
            path.append(child)
        return path

    def first_chain(self) -> "Tree":
        """The path through each node's first child, which drafters make the likeliest."""
        path = [0]
        for node in range(1, len(self)):
            if self.parents[node] == path[-1]:
                path.append(node)
        return self.only(path)

    def only(self, nodes: Sequence[int]) -> "Tree":
        """`nodes` ascend from the root, and hold their own parents."""
        if len(nodes) == len(self):
            return self
        numbers = {-1: -1} | {node: number for number, node in enumerate(nodes)}
        return Tree(
            [self.tokens[node] for node in nodes],
            [numbers[self.parents[node]] for node in nodes],
            self.source if len(nodes) > 1 else "none",
            [self.chances[node] for node in nodes] if self.chances else (),
            [self.sources[node] for node in nodes] if self.sources else (),
            None if self.signals is None else self.signals[list(nodes)],
        )
