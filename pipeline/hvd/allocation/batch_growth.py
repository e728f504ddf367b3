"""Grows the trees of a whole batch in one native call, on several threads where there are any."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hvd.allocation.growth import grow, new_workspace
from hvd.allocation.slots import nodes_of, slot_at
from hvd.base.constants import LARGEST_TREE
from hvd.base.jit import c_function
from hvd.base.tree import OFFER
from hvd.bundle.mlp import Network
from hvd.cache.features import Floats
from hvd.native.arrays import ArrayTable, array_at
from hvd.native.threads import native_lanes, native_threads, on_all_threads
from hvd.native.vectors import claim

_ROWS_PER_THREAD = 4  # at least; for fewer, waking a thread takes longer than it saves

_DRAFTED = np.dtype(
    [("token", np.int32), ("parent", np.int32), ("source", np.int32), ("chance", np.float64)],
    align=True,
)
_ROW = np.dtype(
    [
        ("slot", np.int64),
        ("max_depth", np.int64),
        ("most_nodes", np.int64),
        ("offers", np.int64),
        ("offer_count", np.int64),
        ("size", np.int64),
        ("costs", np.float32, LARGEST_TREE),
    ],
    align=True,
)
_JOB = np.dtype(
    [
        ("counters", np.int32, 2),  # of the threads that have come, and of the rows that are taken
        ("row_count", np.int64),
        *((address, np.int64) for address in ("network", "workspaces", "rows", "drafts")),
    ],
    align=True,
)


class Drafts(NamedTuple):
    """Nodes stand likeliest first, so any beginning of a row is a tree too."""

    sizes: np.ndarray  # with the root
    nodes: np.ndarray  # [batch, width]; past a row's size, their chance is 0


class BatchGrowth:
    """Only one call may run at a time."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._workspaces: list[ArrayTable] = []
        self._job, self._capacity = np.zeros(1, _JOB), 0

    def __reduce__(self) -> tuple[object, ...]:
        return BatchGrowth, (self._network,)  # a copy must not hold this one's addresses

    def __call__(
        self,
        requests: Sequence[tuple[int, int, int]],  # each one's slot, most depth and most nodes
        costs: Floats,  # of each one's cycle, by its draft tokens
        offers: Sequence[np.ndarray] = (),
    ) -> Drafts:
        """The result is valid until the next call."""
        count = len(requests)
        threads = min(native_threads(), count // _ROWS_PER_THREAD) if native_lanes() else 1
        if count > self._capacity or threads > len(self._workspaces):
            self._make_room(count, threads)
        numbers = self._numbers[:count]
        numbers[:, :3], self._costs[:count] = requests, costs
        numbers[:, 3:5] = [(it.ctypes.data, len(it)) for it in offers] or 0
        self._counts[:] = 0, count
        if threads > 1:
            on_all_threads(_work, self._job, threads)
        else:
            c_function(_work).ctypes(self._place)  # so a warm-up compiles it for threads too
        return Drafts(numbers[:, 5], self._drafts[:count])

    def _make_room(self, count: int, threads: int) -> None:
        self._capacity, job = max(count, 2 * self._capacity), self._job
        rows = np.zeros(self._capacity, _ROW)
        self._numbers, self._costs = rows.view(np.int64).reshape(len(rows), -1), rows["costs"]
        self._drafts = np.zeros((self._capacity, LARGEST_TREE), _DRAFTED)
        while len(self._workspaces) < max(1, threads):
            self._workspaces.append(new_workspace(self._network))
        self._addresses = np.array([it.address for it in self._workspaces])
        job["network"], job["workspaces"] = self._network.table.address, self._addresses.ctypes.data
        job["rows"], job["drafts"] = rows.ctypes.data, self._drafts.ctypes.data
        self._counts, self._place = job.view(np.int64)[:2], job.ctypes.data // 4


def _work(place: int) -> None:
    """Each thread takes the next row that no other has taken."""
    job = array_at(4 * place, 1, _JOB)[0]
    thread, rows = claim(place), array_at(job.rows, job.row_count, _ROW)
    work = array_at(job.workspaces, thread + 1, np.int64)[thread]
    drafts = array_at(job.drafts, (job.row_count, LARGEST_TREE), _DRAFTED)
    number = claim(place + 1)
    while number < job.row_count:
        row = rows[number]
        slot, offers = slot_at(row.slot), array_at(row.offers, row.offer_count, OFFER)
        grow(slot, offers, row.costs[: row.most_nodes], row.max_depth, job.network, work)
        row.size, nodes = slot.size, nodes_of(slot)
        for at in range(LARGEST_TREE):
            out, node = drafts[number, at], nodes[at]
            out.token, out.parent, out.source = node.token, node.parent, node.source
            out.chance = node.chance if at < slot.size else 0.0
        number = claim(place + 1)
