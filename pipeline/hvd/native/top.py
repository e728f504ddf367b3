"""Each row's likeliest tokens. A softmax and a top-k in torch cost a tenth of a verified token."""

import math

import numpy as np
from numpy.typing import NDArray

from hvd.base.jit import kernel
from hvd.native.vectors import WIDTH, any_above, exp, load, read, splat, total


@kernel
def find_top(
    logits: int, vocabulary: int, ids: NDArray[np.int32], best: NDArray[np.float32]
) -> None:
    """Fills `ids` and `best` with one row's ids and probabilities. Ties go to the lower id."""
    last, whole = len(ids) - 1, vocabulary - vocabulary % WIDTH
    for rank in range(len(ids)):
        ids[rank], best[rank] = rank, -math.inf
    for first in range(0, vocabulary, WIDTH):
        if first == whole or any_above(load(logits + first), splat(best[last])):
            for token in range(first, min(vocabulary, first + WIDTH)):
                rank, logit = len(ids), read(logits + token)
                while rank and logit > best[rank - 1]:
                    if rank <= last:
                        ids[rank], best[rank] = ids[rank - 1], best[rank - 1]
                    rank -= 1
                if rank <= last:
                    ids[rank], best[rank] = token, logit
    highest, sums = best[0], splat(0.0)
    for first in range(0, whole, WIDTH):
        sums = sums + exp(load(logits + first) - splat(highest))
    mass = total(sums)
    for token in range(whole, vocabulary):
        mass += math.exp(read(logits + token) - highest)
    for rank in range(len(ids)):
        best[rank] = math.exp(best[rank] - highest) / mass
