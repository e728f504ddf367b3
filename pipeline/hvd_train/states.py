"""Streams replayed states from Parquet, a bounded number at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hvd.cache.features import FEATURE_NAMES
from hvd_train.config import Split
from hvd_train.tables import REPLAY, shards

_ROW_GROUPS_IN_MEMORY = 32

Batch = tuple[Tensor, Tensor]  # features, accepted lengths


class States:
    """A split's states that have a cache draft and a label that the length limit did not cut."""

    def __init__(self, replay: Path, split: Split) -> None:
        self._groups: list[tuple[Path, int]] = []
        for path in shards(replay, split):
            with REPLAY.open(path) as file:
                self._groups += [(path, group) for group in range(file.num_row_groups)]
        self._whole = None
        if len(self._groups) <= _ROW_GROUPS_IN_MEMORY:
            self._whole = _read(self._groups)

    def blocks(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        if self._whole is not None:
            yield self._whole
            return
        order = shuffle.permutation(len(self._groups)) if shuffle else range(len(self._groups))
        groups = [self._groups[index] for index in order]
        for first in range(0, len(groups), _ROW_GROUPS_IN_MEMORY):
            yield _read(groups[first : first + _ROW_GROUPS_IN_MEMORY])

    def batches(self, size: int, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        for features, labels in self.blocks(shuffle):
            order = shuffle.permutation(len(labels)) if shuffle else np.arange(len(labels))
            # Even batches: a last one of a few rows would be a noisy step.
            for rows in np.array_split(order, max(1, -(-len(order) // size))):
                if len(rows):
                    yield features[rows], labels[rows]


def _read(groups: Sequence[tuple[Path, int]]) -> Batch:
    names = [*FEATURE_NAMES, "accepted_length"]
    parts = [np.empty((0, len(names)), np.float32)]
    for path, group in groups:
        with REPLAY.open(path) as file:
            table = file.read_row_group(group, [*names, "cut_short"], use_threads=False)
        usable = (table["draft_length"].to_numpy() > 0) & ~table["cut_short"].to_numpy()
        columns = np.stack([table[name].to_numpy() for name in names], dtype=np.float32)
        parts.append(columns.T[usable])
    rows = torch.from_numpy(np.concatenate(parts))
    return rows[:, :-1], rows[:, -1]
