"""Drafts with an EAGLE3 head, which catches up with the committed tokens only when asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hvd.base.transfers import to_device, to_host
from hvd.base.tree import Tree
from hvd.cache.successors import Successors
from hvd.drafters.eagle3.growth import Candidates, best_tree, grow
from hvd.drafters.eagle3.head import Eagle3Head
from hvd.native.logits import Predictions
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores
from hvd.targets.lean.graphs import graphs_on, span_of, spans_up_to


@dataclass(eq=False)
class Eagle3:
    head: Eagle3Head
    taps: Sequence[int]
    draft_tokens: int  # without the root
    depth: int  # passes after the first, so nodes lie up to one level deeper
    top_k: int
    reads_predictions: bool = False

    def __post_init__(self) -> None:
        self.top_k = min(self.top_k, self.head.config.draft_vocab_size)
        self.graphs = graphs_on(self.head.device)
        self._static = self.head.new_memory(1, 0)

    def open(self, rows: int, successors: Successors, learns: bool) -> "Eagle3Drafting":
        return Eagle3Drafting(self, [HeadRows(self.head) for _ in range(rows)])

    @torch.inference_mode()
    def capture(self, tokens: int) -> None:
        if self.graphs is not None:
            rows, speculative = HeadRows(self.head), self.depth * self.top_k
            for span in spans_up_to(tokens + speculative):
                rows.committed = max(1, span - speculative)
                rows.make_room(rows.committed)
                self.grow([rows], [1], rows.memory.new_ones(1, self.head.config.hidden_size))

    def grow(self, asked: Sequence["HeadRows"], roots: Sequence[int], states: Tensor) -> Candidates:
        lengths = [[rows.committed] for rows in asked]
        span = max(lengths)[0] + self.depth * self.top_k
        graphs = self.graphs if len(asked) == 1 else None
        if graphs is not None:
            span = span_of(span)
            if span > self._static.shape[2]:
                graphs.clear()
                self._static = self.head.new_memory(1, span)
            memory = _gathered(asked, self._static[:, :, :span])
        elif len(asked) > 1:
            memory = _gathered(asked, self.head.new_memory(len(asked), span))
        else:
            memory = asked[0].with_room(span)
        function = partial(grow, self.head, self.top_k, self.depth + 1, memory)
        given = to_device(roots, self.head.device), states, to_device(lengths, self.head.device)
        return function(*given) if graphs is None else graphs.run(span, function, given)


def _gathered(asked: Sequence["HeadRows"], memory: Tensor) -> Tensor:
    """The head has one layer, so a copy costs less than any one of its passes over it."""
    for into, rows in zip(memory, asked, strict=True):
        into[:, : rows.committed] = rows.memory[0, :, : rows.committed]
        into[:, rows.committed :].zero_()
    return memory


@dataclass(frozen=True)
class Eagle3Drafting:
    drafter: Eagle3
    rows: Sequence["HeadRows"]

    def start(self, row: int, shared: int) -> None:
        self.rows[row].cut(shared)

    def propose(self, requests: Mapping[int, Request]) -> dict[int, Tree]:
        """One wait for the device."""
        drafter, top_k = self.drafter, self.drafter.top_k
        trees = {row: Tree.chain(request.tokens[-1]) for row, request in requests.items()}
        ready = {
            row: request
            for row, request in requests.items()
            if request.room > 0 and self.rows[row].can_catch_up(request.tokens)
        }
        if ready:
            states = torch.cat([self.rows[row].catch_up(it.tokens) for row, it in ready.items()])
            roots = [request.tokens[-1] for request in ready.values()]
            found = to_host(drafter.grow([self.rows[row] for row in ready], roots, states))
            for number, (row, request) in enumerate(ready.items()):
                fitting = top_k + (min(request.room, drafter.depth + 1) - 1) * top_k**2
                candidates = (part[number, :fitting] for part in found)
                trees[row] = best_tree(roots[number], drafter.draft_tokens, *candidates)
        return trees

    def observe(
        self,
        row: int,
        block: Block,
        scores: Scores,
        path: Sequence[int],
        predictions: Predictions | None,
    ) -> None:
        self.rows[row].observe(block, scores, path)


class HeadRows:
    """One request's. Row t pairs the target's features at t with token t + 1.

    `memory` holds `committed` such rows. Those of a tree are never kept: they came from the head's
    own states and not from the target's.
    """

    def __init__(self, head: Eagle3Head) -> None:
        self.committed = 0
        self.memory = head.new_memory(1, 0)
        self._head = head
        self._waiting: list[Tensor] = []  # features that have no row yet

    def cut(self, length: int) -> None:
        """Keep the features of the first tokens only."""
        self.committed = min(self.committed, length)
        waiting = length - self.committed
        self._waiting = [torch.cat(self._waiting)[:waiting]] if waiting else []

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        assert scores.hidden is not None
        unseen = len(block.unseen)
        rows = [*range(unseen), *(unseen + node for node in path)]
        self._waiting.append(scores.hidden.index_select(0, to_device(rows, self._head.device)))

    def can_catch_up(self, tokens: Sequence[int]) -> bool:
        """At first the target has not read the prompt."""
        waiting = sum(map(len, self._waiting))
        return waiting > 0 and self.committed + waiting >= len(tokens) - 1

    def catch_up(self, tokens: Sequence[int]) -> Tensor:
        """Returns the last row's state. Earlier rows need only keys and values."""
        head, first = self._head, self.committed
        states = head.fuse(torch.cat(self._waiting))
        self._waiting.clear()
        self.committed += len(states)
        inputs = head.inputs(to_device(tokens[first + 1 :], head.device), states)
        new = head.keys_and_values(inputs, torch.arange(first, self.committed, device=head.device))
        self.make_room(self.committed)
        self.memory[0, :, first : self.committed] = new.flatten(0, 1)
        return states[-1:]

    def with_room(self, span: int) -> Tensor:
        self.make_room(span)
        self.memory[:, :, self.committed : span].zero_()  # even a masked NaN would spread
        return self.memory[:, :, :span]

    def make_room(self, span: int) -> None:
        if span > (old := self.memory).shape[2]:
            self.memory = self._head.new_memory(1, span * 3 // 2)
            self.memory[:, :, : old.shape[2]] = old
