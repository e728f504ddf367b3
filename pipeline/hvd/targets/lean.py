"""Verification on the lean model. Keys and values are stored by position, so rollback is cheap."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hvd.targets.interface import Block, Drafts, Scores, to_device
from hvd.targets.lean_model import Inputs, LeanModel
from hvd.tree import Tree

PROMPT_CHUNK = 512  # bounds the mask and the activations of a long prompt


class LeanTarget:
    drafts = Drafts.TREES

    def __init__(self, model: LeanModel) -> None:
        self.model = model
        self.device = model.device

    def open(self, sequences: int, tokens: int, taps: Sequence[int] = ()) -> "LeanSession":
        return LeanSession(self.model, self.model.new_memory(sequences, tokens), taps)


class LeanSession:
    """For each sequence, `memory` is valid up to its length, and past it holds the last block."""

    def __init__(self, model: LeanModel, memory: Tensor, taps: Sequence[int]) -> None:
        self.lengths = [0] * memory.shape[1]
        self.memory = memory
        self._model = model
        self._taps = taps

    def verify(self, blocks: Sequence[Block]) -> Scores:
        if not any(block.unseen for block in blocks):
            return self._run(0, blocks)
        # Prompts differ too much in length to be padded to one.
        return _joined([self._run_long(row, block) for row, block in enumerate(blocks)])

    def keep(self, paths: Sequence[Sequence[int]]) -> None:
        for row, path in enumerate(paths):
            root = self.lengths[row]
            if path[-1] >= len(path):
                nodes = to_device(path, self.memory.device)
                kept = self.memory[:, row, :, root:].index_select(2, nodes)
                self.memory[:, row, :, root : root + len(path)] = kept
            self.lengths[row] += len(path)

    def rewind(self, tokens: int) -> None:
        self.lengths[0] -= tokens

    def retain(self, sequences: Sequence[int]) -> None:
        moved = [place for place, row in enumerate(sequences) if place != row]
        span = max(self.lengths)
        self.memory[:, moved, :, :span] = self.memory[:, [sequences[at] for at in moved], :, :span]
        self.memory = self.memory[:, : len(sequences)]
        self.lengths = [self.lengths[row] for row in sequences]

    def _run_long(self, row: int, block: Block) -> Scores:
        unseen, tapped = block.unseen, []
        while len(unseen) > PROMPT_CHUNK:
            chunk = Block(unseen[: PROMPT_CHUNK - 1], Tree.chain(unseen[PROMPT_CHUNK - 1]))
            tapped.append(self._run(row, [chunk]).hidden)
            self.lengths[row] += 1
            unseen = unseen[PROMPT_CHUNK:]
        logits, hidden = self._run(row, [Block(unseen, block.tree)])
        return Scores(logits, _stacked([*tapped, hidden]))

    def _run(self, first: int, blocks: Sequence[Block]) -> Scores:
        """One pass for the sequences from `first` on. Their lengths move up to the trees' roots."""
        rows = slice(first, first + len(blocks))
        width = max(len(block) for block in blocks)
        span = max(self.lengths[rows]) + width
        self._make_room(span)
        inputs = pad_blocks(blocks, self.lengths[rows], width)
        hidden, tapped = self._model.run(
            Inputs(*(part.to(self.memory.device, non_blocking=True) for part in inputs)),
            self.memory[:, rows, :, :span],
            self._taps,
        )
        for row, block in enumerate(blocks, first):
            self.lengths[row] += len(block.unseen)
        logits = self._model.logits(_unpadded(hidden, blocks, trees_only=True))
        return Scores(logits, None if tapped is None else _unpadded(tapped, blocks))

    def _make_room(self, tokens: int) -> None:
        old = self.memory
        if tokens > old.shape[3]:
            self.memory = self._model.new_memory(old.shape[1], max(tokens, old.shape[3] * 3 // 2))
            self.memory[:, :, :, : old.shape[3]] = old


def pad_blocks(blocks: Sequence[Block], starts: Sequence[int], width: int) -> Inputs:
    """On the host. Padding attends to itself, and no real token attends to it."""
    tokens = np.zeros((len(blocks), width), np.int64)
    depths = np.zeros_like(tokens)
    ancestry = np.tile(np.eye(width, dtype=np.bool_), (len(blocks), 1, 1))
    for row, block in enumerate(blocks):
        tokens[row, : len(block)] = block.tokens
        if len(block) > 1:
            depths[row, : len(block)] = block.depths
            ancestry[row, : len(block), : len(block)] = block.ancestry()
    parts = (tokens, depths, ancestry, np.array(starts, np.int64)[:, None])
    return Inputs(*(torch.from_numpy(part) for part in parts))


def _unpadded(padded: Tensor, blocks: Sequence[Block], trees_only: bool = False) -> Tensor:
    if len(padded) == len(blocks):
        return padded
    parts = zip(padded.chunk(len(blocks)), blocks, strict=True)
    return torch.cat(
        [rows[len(block.unseen) if trees_only else 0 : len(block)] for rows, block in parts]
    )


def _stacked(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if present else None


def _joined(scores: Sequence[Scores]) -> Scores:
    logits = torch.cat([part.logits for part in scores])
    return Scores(logits, _stacked([part.hidden for part in scores]))
