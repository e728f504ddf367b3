"""What the target has predicted after each token."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hvd.native.logits import TOP_TOKENS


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
