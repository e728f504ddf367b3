"""What the target has predicted after each token."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hvd.base.jit import kernel
from hvd.cache.automaton import Ints
from hvd.cache.features import Floats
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


@kernel
def _blend(ids: Ints, probabilities: Floats, new_ids: Ints, new: Floats, weight: float) -> None:
    for rank in range(len(ids)):
        probabilities[rank] *= 1 - weight
    for place in range(len(new_ids)):
        slot = 0
        for rank in range(len(ids)):
            if ids[rank] == new_ids[place] and probabilities[rank] > 0:
                slot = rank
                break
            if probabilities[rank] < probabilities[slot]:
                slot = rank
        added = np.float32(weight * new[place])
        if ids[slot] == new_ids[place]:
            probabilities[slot] += added
        elif added > probabilities[slot]:
            ids[slot], probabilities[slot] = new_ids[place], added


@kernel
def blend_into_row(
    ids: Ints, probabilities: Floats, new_ids: Ints, new: Floats, weight: float
) -> None:
    """Mixes predictions into a token's row. An empty row takes the new ones whole."""
    total = 0.0
    for probability in probabilities:
        total += probability
    _blend(ids, probabilities, new_ids, new, weight if total else 1.0)
