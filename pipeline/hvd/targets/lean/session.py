"""Verification on the lean model, in torch."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from hvd.base.transfers import to_device
from hvd.targets.interface import Block, Drafts, Prefix, Scores, Session
from hvd.targets.lean.model import LeanModel
from hvd.targets.slots import KeysAndValues, ResumableSession, by_row, pad_blocks, tree_rows


class LeanTarget:
    drafts = Drafts.TREES
    batches = True

    def __init__(self, model: LeanModel) -> None:
        self.model = model
        self.device = model.device

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        return LeanSession(self.model, rows, taps, tokens)


class LeanSession(ResumableSession):
    def __init__(self, model: LeanModel, rows: int, taps: Sequence[int], tokens: int = 0) -> None:
        super().__init__(rows)
        self._memory = model.new_memory(rows, tokens)
        self._model = model
        self._taps = taps

    @property
    def memory(self) -> Tensor:
        return self._memory

    def prefix(self, row: int) -> Prefix:
        return Prefix(self.memory[:, row, :, : self.lengths[row]].clone(), self.lengths[row])

    def resume(self, row: int, prefix: Prefix) -> None:
        self._make_room(prefix.length)
        self.memory[:, row, :, : prefix.length] = prefix.memory[:, :, : prefix.length]
        self.lengths[row] = prefix.length

    def _memory_of(self, row: int) -> Sequence[Tensor]:
        return [self.memory[:, row]]

    def _reserve(self, row: int, tokens: int, like: KeysAndValues) -> None:
        self._make_room(tokens)

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        """Rows between the blocks' take part as padding, which costs attention only."""
        blocks, device = dict(sorted(blocks.items())), self._model.device
        first, stop = min(blocks), max(blocks) + 1
        width, starts = max(map(len, blocks.values())), self.lengths[first:stop]
        span = max(starts) + width
        self._make_room(span)
        inputs = pad_blocks([blocks.get(row) for row in range(first, stop)], starts, width)
        real = [(row - first) * width + at for row in blocks for at in range(len(blocks[row]))]
        hidden, tapped = self._model.run(
            inputs.to(device),
            self.memory[:, first:stop, :, :span],
            self._taps,
            to_device(real, device) if len(real) < inputs.tokens.numel() else None,
        )
        return by_row(self._model.logits(tree_rows(hidden, blocks)), tapped, blocks)

    def _make_room(self, tokens: int) -> None:
        old = self.memory
        if tokens > old.shape[3]:
            self._memory = self._model.new_memory(old.shape[1], max(tokens, old.shape[3] * 3 // 2))
            self.memory[:, :, :, : old.shape[3]] = old
