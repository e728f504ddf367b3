"""What the decode loop needs of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from hvd.base.tree import Tree


class Drafts(IntEnum):
    """What a model can verify and roll back."""

    NONE = 0
    CHAINS = 1
    TREES = 2


@dataclass(frozen=True)
class Block:
    """One sequence's share of a pass: committed tokens that the model has not seen, then a tree."""

    unseen: Sequence[int]
    tree: Tree

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Block":
        """Without a draft."""
        return cls(tokens[:-1], Tree.chain(tokens[-1]))

    def __len__(self) -> int:
        return len(self.unseen) + len(self.tree)

    @property
    def tokens(self) -> list[int]:
        return [*self.unseen, *self.tree.tokens]

    @property
    def depths(self) -> list[int]:
        """Each token's position, counted from the block's first."""
        unseen = len(self.unseen)
        return [*range(unseen), *(unseen + depth for depth in self.tree.depths)]

    def ancestry(self) -> NDArray[np.bool_]:
        sees = np.tri(len(self), dtype=np.bool_)
        sees[len(self.unseen) :, len(self.unseen) :] = self.tree.ancestry()
        return sees


class Scores(NamedTuple):
    """Valid until the session's next pass."""

    logits: torch.Tensor  # one row per tree node
    hidden: torch.Tensor | None  # the tapped layers' inputs side by side, one row per block token


class Prefix(NamedTuple):
    """The keys and values of a sequence's first tokens, apart from any session."""

    memory: torch.Tensor
    length: int
    is_shared: bool = True  # so whoever goes on from it must copy it

    def cut(self, length: int, is_shared: bool) -> "Prefix":
        return Prefix(self.memory, min(self.length, length), is_shared)


class Session(Protocol):
    """The keys and values of some sequences, each in a row. Every `verify` needs its `keep`."""

    @property
    def lengths(self) -> list[int]:
        """How many tokens of each row the model has seen."""

    def verify(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        """One pass, over a block for any of the rows."""

    def keep(self, row: int, path: Sequence[int]) -> None:
        """Keep the block's unseen tokens and this path from its tree's root; drop the rest."""

    def rewind(self, row: int, tokens: int) -> None:
        """Forget the last tokens."""

    def restart(self, row: int) -> None:
        """Give the row to a new sequence."""


class Target(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def drafts(self) -> Drafts: ...

    @property
    def batches(self) -> bool:
        """Whether the rows of a session share their passes."""

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        """`tokens` is the expected length, not a limit. `taps` names layers for `Scores.hidden`."""
