"""Streams replayed states from Parquet, a bounded number at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES
from hvd_train.common.config import Split
from hvd_train.common.progress import Advance
from hvd_train.common.tables import CANDIDATES, REPLAY, shards

_ROW_GROUPS_IN_MEMORY = 32

Batch = tuple[Tensor, Tensor]  # features, labels


class States:
    """A split's states that have a cache draft and a label that the length limit did not cut."""

    _FORMAT = REPLAY
    _FEATURES, _LABEL = FEATURE_NAMES, "accepted_length"

    def __init__(self, replay: Path, split: Split, features: Sequence[str] = ()) -> None:
        self._columns = (*(features or self._FEATURES), self._LABEL)
        self._groups: list[tuple[Path, int]] = []
        for path in shards(replay, split):
            with self._FORMAT.open(path) as file:
                self._groups += [(path, group) for group in range(file.num_row_groups)]
        self._whole = None
        if len(self._groups) <= _ROW_GROUPS_IN_MEMORY:
            self._whole = self._read(self._groups)

    def blocks(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        if self._whole is not None:
            yield self._whole
            return
        order = shuffle.permutation(len(self._groups)) if shuffle else range(len(self._groups))
        groups = [self._groups[index] for index in order]
        for first in range(0, len(groups), _ROW_GROUPS_IN_MEMORY):
            yield self._read(groups[first : first + _ROW_GROUPS_IN_MEMORY])

    def batches(self, size: int, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        for features, labels in self.blocks(shuffle):
            order = shuffle.permutation(len(labels)) if shuffle else np.arange(len(labels))
            # Even batches: a last one of a few rows would be a noisy step.
            for rows in np.array_split(order, max(1, -(-len(order) // size))):
                if len(rows):
                    yield features[rows], labels[rows]

    def _read(self, groups: Sequence[tuple[Path, int]]) -> Batch:
        parts = [np.empty((0, len(self._columns)), np.float32)]
        for path, group in groups:
            with self._FORMAT.open(path) as file:
                names = [name for name in file.schema_arrow.names if name not in ("id", "split")]
                table = file.read_row_group(group, names, use_threads=False)
            columns = np.zeros((len(self._columns), len(table)), np.float32)
            for column, name in zip(columns, self._columns, strict=True):
                if name in names:  # an older version has fewer features
                    column[:] = table[name].to_numpy()
            parts.append(columns.T[self._usable(table)])
        rows = torch.from_numpy(np.concatenate(parts))
        return rows[:, :-1], rows[:, -1]

    def _usable(self, table: pa.Table) -> Any:
        return (table["draft_length"].to_numpy() > 0) & ~table["cut_short"].to_numpy()


class Candidates(States):
    """A split's candidate tokens, and whether each was accepted."""

    _FORMAT = CANDIDATES
    _FEATURES, _LABEL = CANDIDATE_FEATURES, "accepted"

    def _usable(self, table: pa.Table) -> Any:
        return slice(None)


class Epochs:
    """Gives Lightning a new pass over the states each time that it asks."""

    def __init__(self, states: States, size: int, seed: int | None = None) -> None:
        self._states, self._size = states, size
        self._shuffle = None if seed is None else np.random.default_rng(seed)
        self.advance: Advance = ignore

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._states.batches(self._size, self._shuffle):
            yield batch
            self.advance(len(batch[1]))

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "advance": ignore}  # a spawned process has no progress bar


def ignore(steps: int) -> None:
    pass
