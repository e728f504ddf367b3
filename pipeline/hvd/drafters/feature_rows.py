"""One request's keys and values in a drafter that reads the target's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from hvd.base.transfers import to_device
from hvd.targets.interface import Block, Prefix, Scores


class FeatureRows(ABC):
    """`memory` is [1, heads, rows, dim], and holds a row for each of `committed` positions.

    The rows of a draft are never kept: they came from the drafter's states and not the target's.
    """

    def __init__(self, memory: Tensor) -> None:
        self.committed = 0
        self.memory = memory
        self._waiting: list[Tensor] = []  # features that have no row yet

    def prefixes(self) -> tuple[Prefix, Prefix | None]:
        """The rows, and the features that follow them, with the length at which those end."""
        self._waiting = [torch.cat(self._waiting)] if self._waiting else []
        waiting = (Prefix(it, self.committed + len(it)) for it in self._waiting)
        return Prefix(self.memory, self.committed), next(waiting, None)

    def restart(self, rows: Prefix | None = None, waiting: Prefix | None = None) -> None:
        self.memory, self.committed, self._waiting = self.like(1, 0), 0, []
        if rows:
            self.memory = (
                rows.memory[:, :, : rows.length].clone() if rows.is_shared else rows.memory
            )
            self.committed = rows.length
        if waiting and waiting.length > self.committed:
            self._waiting = [waiting.memory[: waiting.length - self.committed]]

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        assert scores.hidden is not None
        unseen = len(block.unseen)
        rows = [*range(unseen), *(unseen + node for node in path)]
        self._waiting.append(scores.hidden.index_select(0, to_device(rows, self.memory.device)))

    def can_catch_up(self, tokens: Sequence[int]) -> bool:
        """At first the target has not read the prompt."""
        waiting = sum(map(len, self._waiting))
        return waiting > 0 and self.committed + waiting >= len(tokens) - 1

    def catch_up(self, tokens: Sequence[int]) -> Tensor:
        """Gives every waiting position its row. Returns the last one's state, as a row."""
        features, first = torch.cat(self._waiting), self.committed
        self._waiting.clear()
        self.committed += len(features)
        positions = torch.arange(first, self.committed, device=features.device)
        rows, state = self._rows_of(features, positions, tokens[first + 1 :])
        self.make_room(self.committed)
        self.memory[0, :, first : self.committed] = rows
        return state

    def with_room(self, span: int) -> Tensor:
        self.make_room(span)
        self.memory[:, :, self.committed : span].zero_()  # even a masked NaN would spread
        return self.memory[:, :, :span]

    def make_room(self, span: int) -> None:
        if span > (old := self.memory).shape[2]:
            self.memory = self.like(1, span * 3 // 2)
            self.memory[:, :, : old.shape[2]] = old

    def like(self, requests: int, rows: int) -> Tensor:
        return self.memory.new_zeros(requests, self.memory.shape[1], rows, self.memory.shape[3])

    @abstractmethod
    def _rows_of(
        self, features: Tensor, positions: Tensor, following: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Their memory, and the last one's state. `following` has each position's next token."""


def store(memory: Tensor, firsts: Tensor, new: Tensor) -> None:
    """`new` is [heads, requests * rows, dim], and each request's rows go to its `firsts` on."""
    rows = new.unflatten(1, (len(memory), -1)).transpose(0, 1)
    places = firsts + torch.arange(rows.shape[2], device=firsts.device)
    memory.scatter_(2, places[:, None, :, None].expand_as(rows), rows)
