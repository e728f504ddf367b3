"""Keeps a drafter's likeliest paths, level by level, in shapes that a graph can replay."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvd.base.tree import OFFER, Tree


class Candidates(NamedTuple):
    """Each [requests, candidates], level by level. Candidate n is node n + 1, after the root."""

    scores: Any  # the log-probability of its path
    tokens: Any
    parents: Any


class Beam:
    """Its `tokens` [requests, width] are the roots at first, and then the best of each level."""

    def __init__(self, roots: Tensor, width: int) -> None:
        self.tokens, self._width = roots[:, None], width
        self._scores = torch.zeros(self.tokens.shape, device=roots.device)
        self._nodes = torch.zeros_like(self.tokens)
        self._levels: list[Candidates] = []
        self._count = 1

    def add(self, steps: Tensor, tokens: Tensor) -> None:
        """The children of each of its tokens, and their log-probabilities."""
        scores = (self._scores[:, :, None] + steps).flatten(1)
        parents = self._nodes[:, :, None].expand(-1, -1, self._width).flatten(1)
        self._levels.append(
            Candidates(scores, tokens.expand(*self.tokens.shape, -1).flatten(1), parents)
        )

    def advance(self) -> Tensor:
        """On to the last level's best. Returns where each one's parent stood in the beam."""
        scores, tokens, _ = self._levels[-1]
        self._scores, chosen = scores.topk(self._width)
        self._nodes, self.tokens = self._count + chosen, tokens.gather(1, chosen)
        self._count += scores.shape[1]
        return torch.floor_divide(chosen, self._width)

    def candidates(self) -> Candidates:
        return Candidates(*(torch.cat(parts, 1) for parts in zip(*self._levels, strict=True)))


def best_tree(
    root: int, count: int, scores: np.ndarray, tokens: np.ndarray, parents: np.ndarray
) -> Tree:
    """In pool order. A tie goes to the earlier node, so that no node is kept without its parent."""
    # A drafter may overflow.
    scores = np.nan_to_num(np.concatenate([[0.0], scores]), nan=-1e30, neginf=-1e30)
    offers = np.empty(len(scores), OFFER)
    offers[0], offers["token"][1:], offers["parent"][1:] = (root, -1, 1.0), tokens, parents
    offers["step"][1:] = np.exp(scores[1:] - scores[parents])
    kept = np.sort(np.argsort(-scores, kind="stable")[: count + 1])
    numbers = {-1: -1} | {index: number for number, index in enumerate(kept.tolist())}
    return Tree(
        offers["token"][kept].tolist(),
        [numbers[parent] for parent in offers["parent"][kept].tolist()],
        "drafter",
        np.exp(scores[kept]).tolist(),
        pool=offers,
    )
