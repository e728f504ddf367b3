"""Each running request has a slot, by whose address the kernels for a whole batch find it."""

import numpy as np

from hvd.allocation.calibrator import SIGNAL
from hvd.base.constants import LONGEST_DRAFT
from hvd.base.jit import Record, kernel, view_kernel
from hvd.base.tree import DRAFT_SOURCES, Tree
from hvd.native.arrays import array_at

MOST_NODES = 1 + LONGEST_DRAFT

NODE = np.dtype(
    [
        ("token", np.int64),
        ("parent", np.int64),
        ("chance", np.float64),  # that the target accepts it and all its ancestors
        ("source", np.int64),
        ("signals", np.float64, len(SIGNAL)),
    ],
    align=True,
)
SLOT = np.dtype(
    [
        # Addresses, or 0 for what the request lacks.
        ("state", np.int64),
        ("sources", np.int64),
        ("weights", np.int64),  # its calibrator's
        ("nodes", np.int64),  # of the draft that awaits its pass
        ("size", np.int64),  # of that draft, with the root
        ("has_signals", np.int64),  # whether a calibrator can learn from it
        ("branches", np.int64),
        ("is_sampled", np.int64),
        ("lasts", np.int64),  # whether the target's predictions may teach other requests
    ],
    align=True,
)


class Slot:
    def __init__(self, **fields: int) -> None:
        self.record, self.nodes = np.zeros(1, SLOT), np.zeros(MOST_NODES, NODE)
        for name, value in (fields | {"nodes": self.nodes.ctypes.data, "size": 1}).items():
            self.record[name] = value
        self.address: int = self.record.ctypes.data

    def hold(self, tree: Tree) -> None:
        """A draft that was made in Python. It must have chances."""
        nodes = self.nodes[: len(tree)]
        self.record["size"], self.record["has_signals"] = len(nodes), tree.signals is not None
        nodes["token"], nodes["parent"], nodes["chance"] = tree.tokens, tree.parents, tree.chances
        nodes["source"][1:] = [
            DRAFT_SOURCES.index(tree.source_of(it)) for it in range(1, len(tree))
        ]
        if tree.signals is not None:
            nodes["signals"] = tree.signals


@kernel
def slot_at(address: int) -> Record:
    return array_at(address, 1, SLOT)[0]


@view_kernel
def nodes_of(slot: Record) -> Record:
    return array_at(slot.nodes, MOST_NODES, NODE)


@view_kernel
def weights_of(slot: Record) -> np.ndarray:
    weights: np.ndarray = array_at(slot.weights, len(SIGNAL), np.float64)
    return weights
