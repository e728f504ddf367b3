"""What the decode loop needs of a fallback drafter."""

from collections.abc import Sequence
from typing import Protocol

from hvd.targets.interface import Block, Scores
from hvd.tree import Tree


class Drafting(Protocol):
    """One request's drafting state."""

    def propose(self, tokens: Sequence[int], max_depth: int) -> Tree:
        """A tree whose root is the last of `tokens`, which are all that is committed."""

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        """See every pass of the target, whoever drafted it. Costly work waits for `propose`."""


class Drafter(Protocol):
    @property
    def taps(self) -> Sequence[int]:
        """The target's layers whose inputs it reads."""

    def open(self, remember: bool) -> Drafting:
        """Without `remember`, the request teaches the drafter nothing."""
