"""A transformers cache whose rows lie end to end, so that each takes room by its own length."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from hvd.base.host_memory import zeros

HALVES = ("keys", "values")
_BLANK, _SCRAP, _FIRST = range(3)  # padding is read from one place, and written to another


class PooledCache(Cache):
    """Each layer has a pool of [heads, places, dim] for its keys, and one for its values."""

    def __init__(self, rows: int, layers: int) -> None:
        # A model that adds layers to its cache fails on a tuple, and so takes another path.
        fixed: Any = tuple(DynamicLayer() for _ in range(layers))
        super().__init__(layers=fixed)
        self.rooms = [0] * rows
        self._firsts = [_FIRST] * (rows + 1)
        self._pools: dict[tuple[int, str], Tensor] = {}

    def of_row(self, row: int) -> dict[tuple[int, str], Tensor]:
        first, stop = self._firsts[row : row + 2]
        return {name: pool[:, first:stop] for name, pool in self._pools.items()}

    def resize(self, rooms: Sequence[int]) -> None:
        """The pools move one at a time, so only one of them is ever held twice."""
        firsts = list(accumulate(rooms, initial=_FIRST))
        runs: list[list[int]] = []  # rows that stay neighbours move together
        for old, new, *sizes in zip(self._firsts, firsts, self.rooms, rooms, strict=False):
            if runs and old - runs[-1][0] == new - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += min(sizes)
            elif min(sizes):
                runs.append([old, new, min(sizes)])
        self.rooms, self._firsts = list(rooms), firsts
        for name, pool in self._pools.items():
            moved = self._pools[name] = self._new_pool(pool)
            for old, new, count in runs:
                moved[:, new : new + count] = pool[:, old : old + count]

    def pool(self, name: tuple[int, str], like: Tensor) -> Tensor:
        if name not in self._pools:
            self._pools[name] = self._new_pool(like)
        return self._pools[name]

    def aim(self, spans: Mapping[int, range], device: torch.device) -> None:
        """The next pass is over these rows, and writes these positions of each."""
        firsts, starts, stops = np.array(
            [[self._firsts[row], span.start, span.stop] for row, span in spans.items()]
        ).T[:, :, None]
        width = (stops - starts).max()
        written, read = starts + np.arange(width), np.arange(starts.max() + width)
        self._written, self._read = (
            torch.from_numpy(np.where(at < stops, firsts + at, other)).to(device, non_blocking=True)
            for at, other in ((written, _SCRAP), (read, _BLANK))
        )
        self._lone = slice(firsts.item(), (firsts + stops).item()) if len(spans) == 1 else None
        self._by_heads: dict[int, Tensor] = {}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys = self._store((layer_idx, "keys"), key_states)
        return keys, self._store((layer_idx, "values"), value_states)

    def _new_pool(self, like: Tensor) -> Tensor:
        return zeros((like.shape[-3], self._firsts[-1], like.shape[-1]), like.dtype, like.device)

    def _store(self, name: tuple[int, str], new: Tensor) -> Tensor:
        """Returns [rows, heads, span, dim], which for several rows is a copy of this one pool's."""
        pool = self.pool(name, new)
        heads, places, dim = pool.shape
        pool[:, self._written.to(new.device)] = new.transpose(0, 1)  # a model may be split
        if self._lone:
            return pool[None, :, self._lone]
        if heads not in self._by_heads:
            offsets = places * torch.arange(heads, device=self._read.device)
            self._by_heads[heads] = (self._read[:, None] + offsets[:, None]).flatten()
        read = pool.flatten(0, 1).index_select(0, self._by_heads[heads].to(new.device))
        return read.view(len(new), heads, -1, dim)
