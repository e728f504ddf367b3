"""Verification in a few fixed shapes over one static buffer, so that CUDA graphs can replay it.

A GPU spends most of a short pass waiting for Python to launch kernels. Prompts and batches keep
the eager path. Nothing here needs a GPU but `CudaGraphs`, so tests run the rest on the CPU.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from hvd.base.errors import first_line
from hvd.base.tree import Tree
from hvd.targets.interface import Block, Scores, Session
from hvd.targets.lean.model import LeanModel
from hvd.targets.lean.session import LeanSession, LeanTarget
from hvd.targets.slots import Inputs, pad_blocks

WIDTHS = (1, 8, 16, 40, 64)  # the paper's trees have 32 tokens, and its cache drafts up to 33
SHORTEST_SPAN = 512  # spans of memory double from here

Run = Callable[[], Scores]
Capture = Callable[[Run], Run]


class CudaGraphs:
    """Captures passes. The graphs share their scratch memory, since no two run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._alive: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def __call__(self, run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        # A pool may not be used again once its last graph is gone.
        pool = next((other.pool() for other in self._alive), None)
        with torch.cuda.device(self._device):
            # Libraries set themselves up on first use, which a graph must not record.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                scores = run()
        self._alive.add(graph)

        def replay() -> Scores:
            graph.replay()
            return scores

        return replay


class FixedTarget(LeanTarget):
    def __init__(self, model: LeanModel, capture: Capture) -> None:
        super().__init__(model)
        self.capture: Capture | None = capture  # None once a captured pass has failed
        self.memory = model.new_memory(1, SHORTEST_SPAN)
        self._passes: dict[tuple[int, int, tuple[int, ...]], tuple[Inputs, Run]] = {}
        # The session whose keys and values are in the buffer. A parked one gives way.
        self._owner: Callable[[], object] = lambda: None
        self._is_parked = False

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        if rows > 1 or (self._owner() and not self._is_parked):
            return super().open(rows, tokens, taps)
        self.memory.zero_()  # an overflow in the last request must not reach this one
        session = FixedSession(self, taps)
        self._owner, self._is_parked = weakref.ref(session), False
        return session

    def park(self) -> None:
        self._is_parked = True

    def reclaim(self, session: Session) -> bool:
        """False if another has taken the buffer meanwhile."""
        if self._owner() is session:
            self._is_parked = False
        return self._owner() is session

    def make_room(self, tokens: int) -> None:
        old = self.memory
        if tokens > old.shape[3]:
            self._passes.clear()  # they point into the old buffer
            self.memory = self.model.new_memory(1, _span(tokens))
            self.memory[:, :, :, : old.shape[3]] = old

    @torch.inference_mode()
    def capture_all(self, tokens: int, taps: Sequence[int]) -> None:
        """Between requests: capture now every shape that so many tokens could need."""
        span = _span(tokens + WIDTHS[-1])
        while span >= SHORTEST_SPAN:
            for width in (width for width in WIDTHS if width <= span):
                self.run(Block([], Tree.chain(1, [1] * (width - 1))), span - width, taps)
            span //= 2

    def run(self, block: Block, start: int, taps: Sequence[int]) -> Scores:
        """Scores for the block and its padding."""
        width = next(width for width in WIDTHS if width >= len(block))
        span = _span(start + width)
        self.make_room(span)
        key = (width, span, tuple(taps))
        given = pad_blocks([block], [start], width)
        if key not in self._passes:
            self._passes[key] = self._prepare(given, span, taps)
        inputs, run = self._passes[key]
        _copy(given, inputs)
        return run()

    def _prepare(self, given: Inputs, span: int, taps: Sequence[int]) -> tuple[Inputs, Run]:
        """Capture on blank tokens, then check on the real ones against the eager pass."""
        blank = given._replace(tokens=torch.zeros_like(given.tokens))
        inputs = Inputs(*(part.to(self.device, copy=True) for part in blank))
        eager = partial(_score, self.model, inputs, self.memory[:, :, :, :span], taps)
        if self.capture is None:
            return inputs, eager
        try:
            captured = self.capture(eager)
            _copy(given, inputs)
            logits = captured().logits.float().clone()
            expected = eager().logits.float()
            if (logits - expected).abs().max() <= 0.05 * expected.std():
                return inputs, captured
            cause = "its logits differ"
        except RuntimeError as error:
            cause = first_line(error)
        warnings.warn(f"A CUDA graph failed ({cause}); running eagerly instead.", stacklevel=2)
        self.capture = None
        return inputs, eager


class FixedSession(LeanSession):
    def __init__(self, target: FixedTarget, taps: Sequence[int]) -> None:
        super().__init__(target.model, target.memory, taps)
        self._target = target

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        block = blocks[0]
        if len(block) > WIDTHS[-1]:
            return super()._score(blocks)
        logits, hidden = self._target.run(block, self.lengths[0], self._taps)
        self.memory = self._target.memory
        tapped = None if hidden is None else hidden[: len(block)]
        return {0: Scores(logits[len(block.unseen) : len(block)], tapped)}

    def _make_room(self, tokens: int) -> None:
        self._target.make_room(tokens)
        self.memory = self._target.memory


def _span(tokens: int) -> int:
    return max(SHORTEST_SPAN, 1 << (tokens - 1).bit_length())


def _copy(given: Inputs, inputs: Inputs) -> None:
    for source, static in zip(given, inputs, strict=True):
        static.copy_(source, non_blocking=True)


def _score(model: LeanModel, inputs: Inputs, memory: Tensor, taps: Sequence[int]) -> Scores:
    hidden, tapped = model.run(inputs, memory, taps)
    return Scores(model.logits(hidden), tapped)
