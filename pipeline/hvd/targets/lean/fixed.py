"""Verification in a few fixed shapes over one static buffer, so that graphs can replay it.

Prompts and batches keep the eager path.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hvd.base.tree import Tree
from hvd.targets.interface import Block, Prefix, Scores, Session
from hvd.targets.lean.graphs import Graphs, span_of, spans_up_to
from hvd.targets.lean.model import LeanModel
from hvd.targets.lean.session import LeanTarget, score_eagerly
from hvd.targets.lean.stores import in_buffer
from hvd.targets.slots import Inputs, KeysAndValues, ResumableSession, pad_blocks

WIDTHS = (1, 8, 16, 40, 64)  # the paper's trees have 32 tokens, and its cache drafts up to 33


class FixedTarget(LeanTarget):
    def __init__(self, model: LeanModel, graphs: Graphs) -> None:
        super().__init__(model)
        self.graphs = graphs
        self.memory = model.new_memory(1, 0)
        # The session whose keys and values are in the buffer.
        self._owner: Callable[[], FixedSession | None] = lambda: None

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        if rows > 1 or self._owner():
            if not self._owner():
                self.release()  # a batch has no use for the buffer
            return super().open(rows, tokens, taps)
        self.reach(tokens)
        session = FixedSession(self, taps)
        session.restart(0)
        self._owner = weakref.ref(session)
        return session

    def release(self) -> None:
        """Gives the buffer's memory back, unless it holds a request's keys and values."""
        if not ((owner := self._owner()) and owner.lengths[0]):
            self.graphs.clear()
            self.memory = self.model.new_memory(1, 0)

    def make_room(self, tokens: int) -> None:
        if tokens > self.memory.shape[3]:
            self.release()  # so that two buffers are held only for a copy
            self.graphs.clear()  # they point into the old buffer
            old, self.memory = self.memory, self.model.new_memory(1, tokens)
            self.memory[:, :, :, : old.shape[3]] = old

    def reach(self, tokens: int) -> int:
        """The span for so many tokens. Where memory is short, the buffer ends before a doubling."""
        if tokens > self.memory.shape[3]:
            self.make_room(span_of(tokens))
        return min(span_of(tokens), self.memory.shape[3])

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
        span = self.reach(start + width)
        score = partial(_score, self.model, self.memory[:, :, :, :span], taps)
        given = pad_blocks([block], [start], width)
        return Scores(*self.graphs.run((width, span, *taps), score, given))


class FixedSession(ResumableSession):
    """It has one row, which lies in the target's buffer."""

    def __init__(self, target: FixedTarget, taps: Sequence[int]) -> None:
        super().__init__(1)
        self._target, self._taps = target, taps

    def restart(self, row: int) -> None:
        self._target.memory.zero_()  # even a masked NaN would reach the next sequence
        self.lengths[0] = 0

    def expect(self, row: int, tokens: int) -> None:
        self._target.make_room(tokens)

    def prefix(self, row: int) -> Prefix:
        return Prefix(self._target.memory[:, 0, :, : self.lengths[0]].clone(), self.lengths[0])

    def resume(self, row: int, prefix: Prefix) -> None:
        self._target.reach(prefix.length)
        self._target.memory[:, 0, :, : prefix.length] = prefix.memory[:, :, : prefix.length]
        self.lengths[0] = prefix.length

    def _memory_of(self, row: int) -> Sequence[Tensor]:
        return [self._target.memory[:, 0]]

    def _reserve(self, row: int, tokens: int, like: KeysAndValues) -> None:
        self._target.reach(tokens)

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        block, model = blocks[0], self._target.model
        if len(block) > WIDTHS[-1]:
            self._target.reach(self.lengths[0] + len(block))
            return score_eagerly(model, blocks, self.lengths, self._memory_of(0), self._taps)
        logits, hidden = self._target.run(block, self.lengths[0], self._taps)
        tapped = None if hidden is None else hidden[: len(block)]
        return {0: Scores(logits[len(block.unseen) : len(block)], tapped)}


def _score(model: LeanModel, memory: Tensor, taps: Sequence[int], *given: Tensor) -> Scores:
    inputs = Inputs(*given)
    store = in_buffer(memory, model.heads, inputs)
    hidden, tapped = model.run(inputs.tokens[0], inputs.positions[0], store, taps)
    return Scores(model.logits(hidden), tapped)
