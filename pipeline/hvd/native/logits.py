"""Reads the best tokens off rows of logits."""

import numpy as np
import torch
from numpy.typing import NDArray

from hvd.native.threads import place
from hvd.native.top import find_top

TOP_TOKENS = 8


def best_tokens(logits: torch.Tensor) -> list[int]:
    # On a CPU, numpy's argmax is several times as fast as torch's.
    best: list[int] = (logits.float().numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    return best


def top_tokens(logits: torch.Tensor) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Each row's likeliest ids and their probabilities, best first."""
    rows, vocabulary = logits.shape
    count = min(TOP_TOKENS, vocabulary)
    if logits.is_cpu:
        floats = logits.float().contiguous()
        ids, chances = np.empty((rows, count), np.int32), np.empty((rows, count), np.float32)
        for row in range(rows):
            find_top(place(floats) + row * vocabulary, vocabulary, ids[row], chances[row])
        return ids, chances
    top = logits.softmax(-1, torch.float32).topk(count)
    # One transfer, so one wait for the device. Float32 holds ids exactly up to 16 million.
    both = torch.stack([top.indices.float(), top.values]).cpu().numpy()
    return both[0].astype(np.int32), both[1]
