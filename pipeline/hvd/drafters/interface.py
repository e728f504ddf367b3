"""What the decode loop needs of a drafter."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from hvd.allocation.context import LearnedState
from hvd.base.tree import Tree
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores


class Drafting(Protocol):
    """The drafting state of a session's rows."""

    def start(self, row: int, shared: int) -> None:
        """A new request takes the row. The target keeps the first `shared` tokens of the last."""

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        """For each, a tree with chances, whose root is its last token, and that fits its room."""

    def observe(self, row: int, block: Block, scores: Scores, path: Sequence[int]) -> None:
        """See every pass of the target, whoever drafted it. Costly work waits for `propose`."""


class Drafter(Protocol):
    @property
    def taps(self) -> Sequence[int]:
        """The target's layers whose inputs it reads."""

    def open(self, rows: int, lessons: LearnedState) -> Drafting: ...
