"""What the decode loop needs of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from hvd.tree import Tree

TOP_TOKENS = 8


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

    logits: torch.Tensor  # one row per tree node, block after block
    hidden: torch.Tensor | None  # the tapped layers' inputs side by side, one row per block token


class Session(Protocol):
    """The keys and values of a batch of sequences. Every `verify` is followed by a `keep`."""

    @property
    def lengths(self) -> list[int]:
        """How many tokens of each sequence the model has seen."""

    def verify(self, blocks: Sequence[Block]) -> Scores:
        """One pass, over one block per sequence."""

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        """Keep each block's unseen tokens and this path from its tree's root; drop the rest."""

    def rewind(self, tokens: int) -> None:
        """Forget the last tokens of a lone sequence."""

    def retain(self, sequences: Sequence[int]) -> None:
        """Go on with only these sequences, in this order."""


class Target(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def drafts(self) -> Drafts: ...

    def open(self, sequences: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        """`tokens` is the expected length, not a limit. `taps` names layers for `Scores.hidden`."""


def to_device(numbers: Sequence[int], device: torch.device) -> torch.Tensor:
    """Without waiting for the device, as a plain copy would."""
    return torch.tensor(numbers).to(device, non_blocking=True)


def top_tokens(logits: torch.Tensor) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Each row's likeliest ids and their probabilities, best first."""
    probabilities, ids = logits.softmax(-1, torch.float32).topk(min(TOP_TOKENS, logits.shape[-1]))
    # One transfer, so one wait for the device. Float32 holds ids exactly up to 16 million.
    both = torch.stack([ids.float(), probabilities]).cpu().numpy()
    return both[0].astype(np.int32), both[1]
