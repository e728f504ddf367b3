"""Verification in a few fixed shapes over one static buffer, so that graphs can replay it.

Prompts and batches keep the eager path.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hvd.base.tree import Tree
from hvd.targets.interface import Block, Scores, Session
from hvd.targets.lean.graphs import Graphs, span_of, spans_up_to
from hvd.targets.lean.model import LeanModel
from hvd.targets.lean.session import LeanSession, LeanTarget
from hvd.targets.slots import Inputs, pad_blocks

WIDTHS = (1, 8, 16, 40, 64)  # the paper's trees have 32 tokens, and its cache drafts up to 33


class FixedTarget(LeanTarget):
    def __init__(self, model: LeanModel, graphs: Graphs) -> None:
        super().__init__(model)
        self.graphs = graphs
        self.memory = model.new_memory(1, 0)
        # The session whose keys and values are in the buffer.
        self._owner: Callable[[], object] = lambda: None

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        if rows > 1 or self._owner():
            return super().open(rows, tokens, taps)
        if tokens > self.memory.shape[3]:
            self.release()  # so that two buffers are never held
        self.memory.zero_()  # an overflow in the last request must not reach this one
        self.make_room(tokens)
        session = FixedSession(self, taps)
        self._owner = weakref.ref(session)
        return session

    def release(self) -> None:
        """Gives the buffer's memory back, unless a request is using it."""
        if not self._owner():
            self.graphs.clear()
            self.memory = self.model.new_memory(1, 0)

    def make_room(self, tokens: int) -> None:
        old = self.memory
        if tokens > old.shape[3]:
            self.graphs.clear()  # they point into the old buffer
            self.memory = self.model.new_memory(1, span_of(tokens))
            self.memory[:, :, :, : old.shape[3]] = old

    @torch.inference_mode()
    def capture(self, tokens: int, taps: Sequence[int]) -> None:
        """Between requests: capture now every shape that so many tokens could need."""
        self.open(1, tokens + WIDTHS[-1])
        for span in spans_up_to(tokens + WIDTHS[-1]):
            for width in (width for width in WIDTHS if width <= span):
                self.run(Block([], Tree.chain(1, [1] * (width - 1))), span - width, taps)

    def run(self, block: Block, start: int, taps: Sequence[int]) -> Scores:
        """Scores for the block and its padding."""
        width = next(width for width in WIDTHS if width >= len(block))
        span = span_of(start + width)
        self.make_room(span)
        score = partial(_score, self.model, self.memory[:, :, :, :span], taps)
        given = pad_blocks([block], [start], width)
        return Scores(*self.graphs.run((width, span, *taps), score, given))


class FixedSession(LeanSession):
    """It works in the target's buffer."""

    def __init__(self, target: FixedTarget, taps: Sequence[int]) -> None:
        self._target = target
        super().__init__(target.model, 1, taps)

    @property
    def memory(self) -> Tensor:
        return self._target.memory

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        block = blocks[0]
        if len(block) > WIDTHS[-1]:
            return super()._score(blocks)
        logits, hidden = self._target.run(block, self.lengths[0], self._taps)
        tapped = None if hidden is None else hidden[: len(block)]
        return {0: Scores(logits[len(block.unseen) : len(block)], tapped)}

    def _make_room(self, tokens: int) -> None:
        self._target.make_room(tokens)


def _score(model: LeanModel, memory: Tensor, taps: Sequence[int], *inputs: Tensor) -> Scores:
    hidden, tapped = model.run(Inputs(*inputs), memory, taps)
    return Scores(model.logits(hidden), tapped)
