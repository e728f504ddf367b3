"""Grows EAGLE3's dynamic tree, catching up with the committed tokens only when asked to draft."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hvd.base.tree import Tree
from hvd.cache.successors import Successors
from hvd.drafters.eagle3.head import Eagle3Head
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores, to_device
from hvd.targets.lean.layers import attend, attention_bias


@dataclass(frozen=True)
class Eagle3:
    head: Eagle3Head
    taps: Sequence[int]
    draft_tokens: int  # without the root
    depth: int  # passes after the first, so nodes lie up to one level deeper
    top_k: int

    def open(self, rows: int, successors: Successors, learns: bool) -> "Eagle3Rows":
        return Eagle3Rows([Eagle3Drafting(self) for _ in range(rows)])


@dataclass(frozen=True)
class Eagle3Rows:
    """The head runs for one request at a time."""

    rows: Sequence["Eagle3Drafting"]

    def start(self, row: int, shared: int) -> None:
        self.rows[row].cut(shared)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        return {row: self.rows[row].propose(r.tokens, r.room) for row, r in requests.items()}

    def observe(self, row: int, block: Block, scores: Scores, path: Sequence[int]) -> None:
        self.rows[row].observe(block, scores, path)


class Eagle3Drafting:
    """Row t pairs the target's features at t with token t + 1.

    `_memory` holds `committed` such rows, and after them the last tree's, which are never kept:
    they came from the head's own states and not from the target's.
    """

    def __init__(self, drafter: Eagle3) -> None:
        self.committed = 0
        self._drafter = drafter
        self._head = drafter.head
        self._device = drafter.head.target_ids.device
        self._waiting: list[Tensor] = []  # features that have no row yet
        self._memory = torch.empty(0)

    def cut(self, length: int) -> None:
        """Keep the features of the first tokens only."""
        self.committed = min(self.committed, length)
        waiting = length - self.committed
        self._waiting = [torch.cat(self._waiting)[:waiting]] if waiting else []

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        assert scores.hidden is not None
        unseen = len(block.unseen)
        rows = [*range(unseen), *(unseen + node for node in path)]
        self._waiting.append(scores.hidden.index_select(0, to_device(rows, self._device)))

    def propose(self, tokens: Sequence[int], max_depth: int) -> Tree:
        known = self.committed + sum(map(len, self._waiting))
        # At first the target has not read the prompt.
        if not self._waiting or known < len(tokens) - 1 or max_depth < 1:
            return Tree.chain(tokens[-1])
        drafted, parents, sums = self.grow(*self.catch_up(tokens), max_depth)
        return Tree([tokens[-1], *drafted], [-1, *parents], "drafter", [1.0, *map(math.exp, sums)])

    def catch_up(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the last row's logits and state. Earlier rows need only keys and values."""
        head, first = self._head, self.committed
        states = head.fuse(torch.cat(self._waiting))
        self._waiting.clear()
        self.committed += len(states)
        inputs = head.inputs(to_device(tokens[first + 1 :], self._device), states)
        positions = torch.arange(first, self.committed, device=self._device)
        self._store(first, head.keys_and_values(inputs, positions))
        nothing_more = torch.ones(1, 0, dtype=torch.bool, device=self._device)
        return self._attend(inputs[-1:], states[-1:], positions[-1:], nothing_more)

    def grow(
        self, logits: Tensor, states: Tensor, max_depth: int
    ) -> tuple[list[int], list[int], list[float]]:
        """The tokens, parents and log-probabilities of the best nodes. One wait for the device."""
        head, top_k = self._head, min(self._drafter.top_k, logits.shape[-1])
        own_row = torch.eye(top_k, dtype=torch.bool, device=self._device)
        # The frontier: its scores, its node numbers, and which speculative rows each one sees.
        scores = torch.zeros(1, device=self._device)
        nodes = torch.zeros(1, device=self._device)
        sees = own_row[:1, :0]
        pool, pooled = [], 1  # candidates as columns of (token, parent, score); node 0 is the root
        last_depth = min(self._drafter.depth + 1, max_depth)
        for depth in range(1, last_depth + 1):
            steps, indexes = logits.log_softmax(-1, torch.float32).topk(top_k)
            children = (scores[:, None] + steps).flatten()
            tokens = head.target_ids[indexes.flatten()]
            parents = nodes[:, None].expand(-1, top_k).flatten()
            pool.append(torch.stack([tokens.float(), parents, children]))
            if depth == last_depth:
                break
            scores, chosen = children.topk(top_k)
            nodes = (pooled + chosen).float()
            pooled += len(children)
            rows = chosen // top_k
            states, sees = states[rows], torch.cat([sees[rows], own_row], 1)
            inputs = head.inputs(tokens[chosen], states)
            positions = torch.full((1,), self.committed - 1 + depth, device=self._device)
            self._store(
                self.committed + (depth - 1) * top_k, head.keys_and_values(inputs, positions)
            )
            logits, states = self._attend(inputs, states, positions, sees)
        return _best_nodes(torch.cat(pool, 1).tolist(), self._drafter.draft_tokens)

    def _attend(
        self, inputs: Tensor, states: Tensor, positions: Tensor, sees: Tensor
    ) -> tuple[Tensor, Tensor]:
        head, config = self._head, self._head.config
        visible = torch.cat([sees.new_ones(len(sees), self.committed), sees], 1)
        group = config.num_attention_heads // config.num_key_value_heads
        bias = attention_bias(visible[None], group, states.dtype)
        keys, values = self._memory[:, :, : visible.shape[1]].split(1)
        attended = attend(head.queries(inputs, positions), keys, values, bias)
        return head.predict(head.finish(states, attended))

    def _store(self, first: int, rows: Tensor) -> None:
        end, old = first + rows.shape[2], self._memory
        if not old.numel() or end > old.shape[2]:
            self._memory = rows.new_empty(2, rows.shape[1], 2 * end, rows.shape[3])
            if first:
                self._memory[:, :, :first] = old[:, :, :first]
        self._memory[:, :, first:end] = rows


def _best_nodes(pool: list[list[float]], count: int) -> tuple[list[int], list[int], list[float]]:
    """In pool order. A tie goes to the earlier node, so that no node is kept without its parent."""
    tokens, parents, scores = pool
    kept = sorted(sorted(range(len(scores)), key=lambda index: -scores[index])[:count])
    numbers = {0: 0} | {index + 1: number for number, index in enumerate(kept, 1)}
    return (
        [int(tokens[index]) for index in kept],
        [numbers[int(parents[index])] for index in kept],
        [scores[index] for index in kept],
    )
