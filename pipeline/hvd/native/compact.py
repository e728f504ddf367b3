"""A linear layer that stores bfloat16 weights and computes in float32.

Most checkpoints are published in bfloat16, so even a float32 model loses nothing by it, and a short
pass, which waits for memory, reads half as much.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hvd.base.jit import Record, kernel
from hvd.native.threads import on_all_threads, place
from hvd.native.tiles import Operands, multiply_panel, tile_rows
from hvd.native.vectors import claim, record

_LINE = 64
_PANELS_PER_CLAIM = 4
_TILES_PER_BLOCK = 8  # a block's inputs stay in the L2 cache while the panels go by


def integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


MATRIX = np.dtype(integers("panels", "bias", "depth", "width", "lanes"), align=True)
_JOB = np.dtype([("matrix", MATRIX), *integers("inputs", "outputs", "rows", "counter")], align=True)


class CompactLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, lanes: int) -> None:
        self.shape = self._width, self._depth = tuple(weight.shape)
        padding = -self._width % (2 * lanes)
        padded = pad(weight.bfloat16(), (0, 0, 0, padding))
        panels = padded.view(-1, 2, lanes, self._depth).permute(0, 3, 2, 1)
        # numpy asks for huge pages, which stream faster, but aligns less than a cache line.
        memory = np.empty(panels.nbytes + _LINE, np.uint8)
        aligned = memory[-memory.ctypes.data % _LINE :][: panels.nbytes]
        self._panels = (
            torch.from_numpy(aligned).view(torch.bfloat16).view(panels.shape).copy_(panels)
        )
        self._bias = torch.zeros(len(padded), dtype=torch.float32)
        if bias is not None:
            self._bias[: self._width] = bias

    @property
    def matrix(self) -> tuple[int, ...]:
        """A MATRIX, valid while this layer lives."""
        lanes = self._panels.shape[2]
        return place(self._panels), place(self._bias), self._depth, len(self._bias), lanes

    def __call__(self, inputs: Tensor) -> Tensor:
        """`inputs` is [rows, depth]."""
        rows, depth = inputs.shape
        if depth != self._depth or not inputs.is_cpu:  # the kernel checks nothing
            raise ValueError(f"Expected rows of {self._depth} numbers on the CPU.")
        floats, counter = inputs.float().contiguous(), np.zeros(1, np.int32)
        outputs = floats.new_empty(rows, len(self._bias))
        job = np.array((self.matrix, place(floats), place(outputs), rows, place(counter)), _JOB)
        on_all_threads(_work, job, torch.get_num_threads())
        return outputs[:, : self._width].to(inputs.dtype).contiguous()


def fits_bfloat16(weight: Tensor) -> bool:
    return weight.dtype in (torch.float32, torch.bfloat16) and torch.equal(
        weight.bfloat16().to(weight.dtype), weight
    )


@kernel
def multiply(matrix: Record, inputs: int, outputs: int, rows: int, counter: int) -> None:
    """Any number of threads may share the work, by one counter that starts at 0."""
    depth, width, lanes = matrix.depth, matrix.width, matrix.lanes
    panels, block_rows = width // (2 * lanes), tile_rows(lanes) * _TILES_PER_BLOCK
    claims = -(-panels // _PANELS_PER_CLAIM)  # for each block
    following = claim(counter)
    while following // claims * block_rows < rows:
        first_row, first = following // claims * block_rows, following % claims * _PANELS_PER_CLAIM
        stop = min(panels, first + _PANELS_PER_CLAIM)
        for panel in range(first, stop):
            column, ahead = panel * 2 * lanes, panel + 1
            if ahead == stop:  # claimed now, so that its weights can be fetched meanwhile
                following = claim(counter)
                ahead = following % claims * _PANELS_PER_CLAIM
            operands = Operands(
                depth=depth,
                inputs=inputs + first_row * depth,
                row_step=depth,
                depth_step=1,
                panel=matrix.panels + panel * depth * lanes,
                panel_step=lanes,
                initial=matrix.bias + column,
                initial_step=0,
                outputs=outputs + first_row * width + column,
                output_step=width,
                ahead=matrix.panels + ahead * depth * lanes,
                ahead_step=lanes,
            )
            multiply_panel(True, lanes, min(block_rows, rows - first_row), operands)


def _work(where: int) -> None:
    job = record(_JOB, where, 0)
    multiply(job.matrix, job.inputs, job.outputs, job.rows, job.counter)
