"""Multiplies a few rows by a *panel* of two vectors' width, with all sums in registers.

A packed panel has, for each input, one vector of 32-bit words: output j's bfloat16 weight in the
low half of word j, and output `lanes + j`'s in the high half. So a shift and a mask widen them to
float32, exactly. Every sum runs over the inputs in order, so a row's result never depends on the
other rows.
"""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from hvd.base.jit import kernel
from hvd.native.processor import AVX2, AVX512
from hvd.native.vectors import FLOAT, WORD, broadcast, call, instruction, pointer, prefetch

ROWS = {AVX2: 6, AVX512: 8}  # two sums for each row fill most of the registers
_AVX2_ROWS, _AVX512_ROWS = ROWS.values()


class Operands(NamedTuple):
    """Places, and the steps between them."""

    depth: Any
    inputs: Any
    row_step: Any
    depth_step: Any
    panel: Any
    panel_step: Any
    initial: Any  # what the sums start from
    initial_step: Any
    outputs: Any
    output_step: Any
    ahead: Any  # memory to fetch meanwhile, so that loading and arithmetic overlap
    ahead_step: Any


def _opaque(builder: Any, value: Any) -> Any:
    """Keeps it in a register of its own. LLVM would derive each row's address in every step."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], False)


class TileFrame:
    """Emits what all tiles do: they start two vectors of sums for each row, and store them."""

    def __init__(
        self, builder: Any, lanes: int, rows: int, at: Operands, in_memory: bool = False
    ) -> None:
        """Sums `in_memory` leave the registers to others."""
        self._builder, self._at, self.floats = builder, at, ir.VectorType(FLOAT, lanes)
        numbers = [at.depth.type(row) for row in range(rows)]
        sums = cgutils.alloca_once(builder, self.floats, 2 * rows)
        sums = _opaque(builder, sums) if in_memory else sums
        self.sums = [
            [builder.gep(sums, [WORD(2 * row + n)]) for n in (0, 1)] for row in range(rows)
        ]
        for row, totals in zip(numbers, self.sums, strict=True):
            for total, half in zip(
                totals, self.halves(at.initial, at.initial_step, row), strict=True
            ):
                builder.store(builder.load(half, align=4), total)
        self.starts = [_opaque(builder, self.element(at.inputs, at.row_step, n)) for n in numbers]

    def element(self, place: Any, step: Any, index: Any) -> Any:
        builder = self._builder
        return builder.gep(pointer(builder, place, FLOAT), [builder.mul(step, index)])

    def halves(self, place: Any, step: Any, index: Any) -> list[Any]:
        first = self._builder.bitcast(self.element(place, step, index), self.floats.as_pointer())
        return [self._builder.gep(first, [WORD(half)]) for half in range(2)]

    def accumulate(self, total: Any, left: Any, right: Any) -> None:
        builder, name = self._builder, f"llvm.fma.v{self.floats.count}f32"
        builder.store(call(builder, name, self.floats, left, right, builder.load(total)), total)

    def finish(self) -> None:
        builder, at = self._builder, self._at
        for row, totals in enumerate(self.sums):
            outputs = self.halves(at.outputs, at.output_step, at.depth.type(row))
            for total, output in zip(totals, outputs, strict=True):
                builder.store(builder.load(total), output, align=4)


def split_bfloat16(builder: Any, words: Any) -> list[Any]:
    lanes = words.type.count
    low = builder.shl(words, words.type([16] * lanes))
    high = builder.and_(words, words.type([-(1 << 16)] * lanes))
    return [builder.bitcast(half, ir.VectorType(FLOAT, lanes)) for half in (low, high)]


def _emit_tile(builder: Any, packed: bool, lanes: int, rows: int, at: Operands) -> None:
    frame = TileFrame(builder, lanes, rows, at)
    with cgutils.for_range(builder, at.depth) as loop:
        prefetch(builder, frame.element(at.ahead, at.ahead_step, loop.index))
        line = frame.halves(at.panel, at.panel_step, loop.index)
        weights = [builder.load(half, align=4) for half in line[: 1 if packed else 2]]
        if packed:
            weights = split_bfloat16(
                builder, builder.bitcast(weights[0], ir.VectorType(WORD, lanes))
            )
        for start, totals in zip(frame.starts, frame.sums, strict=True):
            value = builder.load(builder.gep(start, [builder.mul(at.depth_step, loop.index)]))
            factor = broadcast(builder, value, lanes)
            for half, total in zip(weights, totals, strict=True):
                frame.accumulate(total, factor, half)
    frame.finish()


def _emit_any_tile(packed: bool, builder: Any, lanes: Any, rows: Any, operands: Any) -> None:
    at = Operands(*cgutils.unpack_tuple(builder, operands))
    for shape in ((width, height) for width in ROWS for height in range(1, ROWS[width] + 1)):
        same = (
            builder.icmp_signed("==", x, x.type(y))
            for x, y in zip((lanes, rows), shape, strict=True)
        )
        with builder.if_then(builder.and_(*same)):
            # Constant steps free registers, and the weights' product is where the time goes.
            steps = {"depth_step": rows.type(1), "panel_step": rows.type(shape[0])}
            _emit_tile(builder, packed, *shape, at._replace(**steps) if packed else at)


OPERANDS = types.UniTuple(types.int64, len(Operands._fields))
_TILE = instruction(types.void, types.int64, types.int64, OPERANDS)
_packed_tile, _float_tile = (_TILE(partial(_emit_any_tile, packed)) for packed in (True, False))


@kernel
def tile_rows(lanes: int) -> int:
    return _AVX2_ROWS if lanes == AVX2 else _AVX512_ROWS


@kernel
def tile_of(at: Operands, rows: int, tile: int, tiles: int) -> tuple[int, tuple[int, ...]]:
    """Its height and its operands. Tiles are of even height, and share the fetching of `ahead`."""
    height, taller = divmod(rows, tiles)
    first, ahead_step = tile * height + min(tile, taller), -(-at.ahead_step // tiles)
    return height + (tile < taller), (
        at.depth,
        at.inputs + first * at.row_step,
        at.row_step,
        at.depth_step,
        at.panel,
        at.panel_step,
        at.initial + first * at.initial_step,
        at.initial_step,
        at.outputs + first * at.output_step,
        at.output_step,
        at.ahead + tile * ahead_step * at.depth,
        ahead_step,
    )


@kernel
def multiply_panel(packed: bool, lanes: int, rows: int, at: Operands) -> None:
    tiles = -(-rows // tile_rows(lanes))
    for tile in range(tiles):
        height, operands = tile_of(at, rows, tile, tiles)
        if packed:
            _packed_tile(lanes, height, operands)
        else:
            _float_tile(lanes, height, operands)
