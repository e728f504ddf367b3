"""Linear layers that store their weights in panels, as compactly as they can, and give float32.

Most checkpoints are published in bfloat16, so even a float32 model loses nothing by that type, and
a short pass, which waits for memory, reads half as much.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hvd.base.jit import Record, kernel
from hvd.native import int8_blocks
from hvd.native.int8_blocks import BLOCK, BLOCK_WORDS, quantize_inputs, quantize_weights
from hvd.native.int8_tiles import PANEL_VECTORS, multiply_int8_panel
from hvd.native.threads import native_threads, on_all_threads, place
from hvd.native.tiles import Operands, multiply_panel, tile_rows
from hvd.native.vectors import claim, record

BFLOAT16, FLOAT32, INT8 = range(3)
_LINE = 64
_PANELS_PER_CLAIM = 4
_TILES_PER_BAND = 8  # a band's inputs stay in the L2 cache while the panels go by
_PACKED_AT_ONCE = 2**20  # weights


def integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


MATRIX = np.dtype(integers("panels", "bias", "depth", "width", "lanes", "kind"), align=True)
_JOB = np.dtype([("matrix", MATRIX), *integers("inputs", "outputs", "rows", "counter")], align=True)


class PanelLinear:
    """`panels` is [panels, vectors, lanes] of words. A subclass fills it."""

    def __init__(self, kind: int, shape: Sequence[int], bias: Tensor | None, lanes: int) -> None:
        self.kind, self.shape = kind, tuple(shape)
        self._width, self._depth = self.shape
        size = -(-self._width // (2 * lanes)), _vectors(kind, self._depth), lanes
        # numpy asks for huge pages, which stream faster, but aligns less than a cache line.
        memory = np.empty(4 * math.prod(size) + _LINE, np.uint8)
        aligned = memory[-memory.ctypes.data % _LINE :][: len(memory) - _LINE]
        self.panels = torch.from_numpy(aligned).view(torch.int32).view(size)
        self.padded_width = size[0] * 2 * lanes
        self.bias = torch.zeros(self.padded_width, dtype=torch.float32, device="cpu")
        if bias is not None:
            self.bias[: self._width] = bias

    @property
    def matrix(self) -> tuple[int, ...]:
        """A MATRIX, valid while this layer lives."""
        sizes = self._depth, self.padded_width, self.panels.shape[2]
        return place(self.panels), place(self.bias), *sizes, self.kind

    def __call__(self, inputs: Tensor) -> Tensor:
        """`inputs` is [rows, depth]."""
        rows, depth = inputs.shape
        if depth != self._depth or not inputs.is_cpu:  # the kernel checks nothing
            raise ValueError(f"Expected rows of {self._depth} numbers on the CPU.")
        given = floats = inputs.float().contiguous()
        if self.kind == INT8:
            given = floats.new_empty(rows * depth // BLOCK, BLOCK_WORDS)
            quantize_inputs(place(floats), 0, rows * depth, place(given))
        outputs, counter = floats.new_empty(rows, self.padded_width), np.zeros(1, np.int32)
        job = np.array((self.matrix, place(given), place(outputs), rows, place(counter)), _JOB)
        on_all_threads(_work, job, native_threads())
        return outputs[:, : self._width].to(inputs.dtype).contiguous()


class CompactLinear(PanelLinear):
    """It never rounds a weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None, lanes: int) -> None:
        is_short = torch.equal(weight.bfloat16().to(weight.dtype), weight)
        super().__init__(BFLOAT16 if is_short else FLOAT32, weight.shape, bias, lanes)
        halves = pad(weight, (0, 0, 0, -len(weight) % (2 * lanes))).unflatten(0, (-1, 2, lanes))
        halves = halves.permute(0, 3, 2, 1) if is_short else halves.permute(0, 3, 1, 2)
        dtype = torch.bfloat16 if is_short else torch.float32
        self.panels.view(dtype).view(halves.shape).copy_(halves)


class Int8Linear(PanelLinear):
    """Its depth is a multiple of a block, and `lanes` are this processor's."""

    def __init__(self, shape: Sequence[int], bias: Tensor | None, lanes: int) -> None:
        super().__init__(INT8, shape, bias, lanes)

    def pack(self, weights: Iterable[Tensor]) -> None:
        """From the weights of layers side by side. All but the last fill whole panels."""
        first, width = 0, 2 * self.panels.shape[2]
        for weight in weights:
            count = -(-len(weight) // width)
            self._pack(weight, self.panels[first : first + count])
            first += count

    def _pack(self, weight: Tensor, into: Tensor) -> None:
        """A few panels at a time, so that the weight is never whole in float32."""
        lanes, blocks = self.panels.shape[2], self._depth // BLOCK
        count = -(-_PACKED_AT_ONCE // (2 * lanes * self._depth))
        parts = zip(into.split(count), weight.split(count * 2 * lanes), strict=True)
        for panels, rows in parts:
            # Turning both sides makes their product a block's size too large.
            rows = pad(rows.float(), (0, 0, 0, -len(rows) % (2 * lanes))).contiguous() / BLOCK
            words = panels.new_empty(len(panels), 2, lanes, blocks, BLOCK_WORDS)
            quantize_weights(place(rows), rows.numel(), place(words))
            codes = words[..., : int8_blocks.CODE_WORDS]
            codes.view(torch.uint8).add_(int8_blocks.WEIGHT_OFFSET)
            vectors = panels.unflatten(1, (blocks, PANEL_VECTORS))
            vectors[:, :, 1:].unflatten(2, (-1, 2)).copy_(codes.permute(0, 3, 4, 1, 2))
            scales = words.view(torch.float32)[..., int8_blocks.SCALE].permute(0, 3, 2, 1)
            vectors[:, :, 0].view(torch.bfloat16).unflatten(2, (-1, 2)).copy_(scales)


@kernel
def _vectors(kind: int, depth: int) -> int:
    """In a panel."""
    if kind == INT8:
        return depth // BLOCK * PANEL_VECTORS
    return depth if kind == BFLOAT16 else 2 * depth


@kernel
def _band_rows(matrix: Record) -> int:
    return tile_rows(matrix.lanes) * _TILES_PER_BAND * (2 if matrix.kind == INT8 else 1)


@kernel
def count_claims(matrix: Record, rows: int) -> int:
    """The parts into which `multiply` cuts its work."""
    in_band: int = -(-matrix.width // (2 * matrix.lanes * _PANELS_PER_CLAIM))
    return -(-rows // _band_rows(matrix)) * in_band


@kernel
def multiply(matrix: Record, inputs: int, outputs: int, rows: int, counter: int) -> int:
    """Threads share the work by a counter that starts at 0. Returns this one's claims."""
    width, lanes, is_int8 = matrix.width, matrix.lanes, matrix.kind == INT8
    depth = matrix.depth // BLOCK if is_int8 else matrix.depth
    row_step = depth * BLOCK_WORDS if is_int8 else depth
    panel_size = _vectors(matrix.kind, matrix.depth) * lanes
    panels, band_rows, claims = width // (2 * lanes), _band_rows(matrix), count_claims(matrix, 1)
    following, taken = claim(counter), 0
    while following // claims * band_rows < rows:
        first_row, first = following // claims * band_rows, following % claims * _PANELS_PER_CLAIM
        stop, height = min(panels, first + _PANELS_PER_CLAIM), min(band_rows, rows - first_row)
        for panel in range(first, stop):
            column, ahead = panel * 2 * lanes, panel + 1
            if ahead == stop:  # claimed now, so that its weights can be fetched meanwhile
                following, taken = claim(counter), taken + 1
                ahead = following % claims * _PANELS_PER_CLAIM
            operands = Operands(
                depth=depth,
                inputs=inputs + first_row * row_step,
                row_step=row_step,
                depth_step=1,
                panel=matrix.panels + panel * panel_size,
                panel_step=panel_size // depth,
                initial=matrix.bias + column,
                initial_step=0,
                outputs=outputs + first_row * width + column,
                output_step=width,
                ahead=matrix.panels + ahead * panel_size,
                ahead_step=panel_size // depth,
            )
            if is_int8:
                multiply_int8_panel(lanes, height, operands)
            else:
                multiply_panel(matrix.kind == BFLOAT16, lanes, height, operands)
    return taken


def _work(where: int) -> None:
    job = record(_JOB, where, 0)
    multiply(job.matrix, job.inputs, job.outputs, job.rows, job.counter)
