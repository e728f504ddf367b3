"""Grows EAGLE3's dynamic tree for several requests at once, in shapes that a graph can replay."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvd.base.tree import Tree
from hvd.drafters.eagle3.head import Eagle3Head
from hvd.targets.lean.attention import attention_over


class Candidates(NamedTuple):
    """Each [requests, candidates], level by level. Candidate n is node n + 1, after the root."""

    scores: Tensor  # the log-probability of its path
    tokens: Tensor
    parents: Tensor


def grow(
    head: Eagle3Head,
    top_k: int,
    levels: int,
    memory: Tensor,
    roots: Tensor,
    states: Tensor,
    committed: Tensor,
) -> Candidates:
    """Each request's last committed row pairs its state with its root.

    `memory` has room after those rows for `top_k` more for each level but the last.
    """
    requests, device, heads = len(roots), roots.device, head.config.num_attention_heads
    own_row = torch.eye(top_k, dtype=torch.bool, device=device).expand(requests, -1, -1)
    each = torch.arange(requests, device=device)[:, None]
    # The frontier: its scores, its node numbers, and which speculative rows each one sees.
    scores, nodes = torch.zeros(requests, 1, device=device), torch.zeros_like(committed)
    tokens, sees = roots[:, None], own_row[:, :1, :0]
    pool, pooled = [], 1
    for level in range(levels):
        inputs = head.inputs(tokens.flatten(), states)
        positions = (committed + (level - 1)).expand_as(tokens).flatten()
        if level:
            _store(memory, committed + (level - 1) * top_k, head.keys_and_values(inputs, positions))
        queries = head.queries(inputs, positions).view(*tokens.shape, heads, -1)
        visible = (committed, sees) if level else (committed - 1, own_row[:, :1, :1])
        attended = attention_over(memory, heads, *visible)(queries, memory)
        logits, states = head.predict(head.finish(states, attended))

        steps, indexes = logits.log_softmax(-1, torch.float32).topk(top_k)
        children = (scores.reshape(-1, 1) + steps).view(requests, -1)
        tokens = head.target_ids[indexes.view(requests, -1)]
        pool.append((children, tokens, nodes[:, :, None].expand(-1, -1, top_k).flatten(1)))
        if level < levels - 1:
            scores, chosen = children.topk(top_k)
            nodes, pooled, parents = pooled + chosen, pooled + children.shape[1], chosen // top_k
            states = states.view(requests, -1, states.shape[1])[each, parents].flatten(0, 1)
            tokens, sees = tokens.gather(1, chosen), torch.cat([sees[each, parents], own_row], 2)
    return Candidates(*(torch.cat(parts, 1) for parts in zip(*pool, strict=True)))


def _store(memory: Tensor, firsts: Tensor, new: Tensor) -> None:
    rows = new.flatten(0, 1).unflatten(1, (len(memory), -1)).transpose(0, 1)
    places = firsts + torch.arange(rows.shape[2], device=firsts.device)
    memory.scatter_(2, places[:, None, :, None].expand_as(rows), rows)


def best_tree(
    root: int, count: int, scores: np.ndarray, tokens: np.ndarray, parents: np.ndarray
) -> Tree:
    """In pool order. A tie goes to the earlier node, so that no node is kept without its parent."""
    kept = np.sort(np.argsort(-scores, kind="stable")[:count])
    numbers = {0: 0} | {index + 1: number for number, index in enumerate(kept.tolist(), 1)}
    return Tree(
        [root, *tokens[kept].tolist()],
        [-1, *(numbers[parent] for parent in parents[kept].tolist())],
        "drafter",
        [1.0, *map(math.exp, scores[kept].tolist())],
    )
