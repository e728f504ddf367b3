"""Drafts. A draft is a tree, and a chain is a tree without branches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Source = Literal["none", "cache", "drafter"]


@dataclass(frozen=True)
class Tree:
    """Node 0, the root, is the last committed token. A parent comes before its children."""

    tokens: Sequence[int]
    parents: Sequence[int]
    source: Source = "none"
    chances: Sequence[float] = ()  # that each node is reached, if its drafter can tell

    @classmethod
    def chain(cls, root: int, draft: Sequence[int] = (), source: Source = "none") -> Self:
        return cls([root, *draft], range(-1, len(draft)), source if draft else "none")

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    @property
    def is_chain(self) -> bool:
        return self.depths[-1] == len(self) - 1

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

    def accepted_length(self, continuation: Iterable[int]) -> int:
        node = 0
        for token in continuation:
            if (child := self.child(node, token)) is None:
                break
            node = child
        return self.depths[node]

    def first_chain(self) -> "Tree":
        """The path through each node's first child, which drafters make the likeliest."""
        tip, draft = 0, []
        for node in range(1, len(self)):
            if self.parents[node] == tip:
                tip = node
                draft.append(self.tokens[node])
        return Tree.chain(self.tokens[0], draft, self.source)
