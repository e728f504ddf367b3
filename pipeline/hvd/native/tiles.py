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
from hvd.native.vectors import FLOAT, WORD, broadcast, call, instruction, pointer

AVX2, AVX512 = 8, 16  # lanes
_ROWS = {AVX2: 6, AVX512: 8}  # two sums for each row fill most of the registers
_AVX2_ROWS, _AVX512_ROWS = _ROWS.values()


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


def _emit_tile(builder: Any, packed: bool, lanes: int, rows: int, at: Operands) -> None:
    floats, words = ir.VectorType(FLOAT, lanes), ir.VectorType(WORD, lanes)
    number = at.depth.type

    def element(place: Any, step: Any, index: Any) -> Any:
        return builder.gep(pointer(builder, place, FLOAT), [builder.mul(step, index)])

    def halves(first: Any) -> list[Any]:
        vectors = builder.bitcast(first, floats.as_pointer())
        return [builder.gep(vectors, [number(half)]) for half in range(2)]

    sums = [
        [cgutils.alloca_once_value(builder, builder.load(half, align=4)) for half in initial]
        for initial in (
            halves(element(at.initial, at.initial_step, number(r))) for r in range(rows)
        )
    ]
    starts = [_opaque(builder, element(at.inputs, at.row_step, number(row))) for row in range(rows)]
    with cgutils.for_range(builder, at.depth) as loop:
        later = element(at.ahead, at.ahead_step, loop.index)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), later, WORD(0), WORD(2), WORD(1))  # L2
        line = halves(element(at.panel, at.panel_step, loop.index))
        if packed:
            both = builder.bitcast(builder.load(line[0], align=4), words)
            low = builder.shl(both, words([16] * lanes))
            high = builder.and_(both, words([-(1 << 16)] * lanes))
            weights = [builder.bitcast(half, floats) for half in (low, high)]
        else:
            weights = [builder.load(half, align=4) for half in line]
        for start, totals in zip(starts, sums, strict=True):
            value = builder.load(builder.gep(start, [builder.mul(at.depth_step, loop.index)]))
            factor = broadcast(builder, value, lanes)
            for half, total in zip(weights, totals, strict=True):
                terms = factor, half, builder.load(total)
                builder.store(call(builder, f"llvm.fma.v{lanes}f32", floats, *terms), total)
    for row, totals in enumerate(sums):
        outputs = halves(element(at.outputs, at.output_step, number(row)))
        for total, output in zip(totals, outputs, strict=True):
            builder.store(builder.load(total), output, align=4)


def _emit_any_tile(packed: bool, builder: Any, lanes: Any, rows: Any, operands: Any) -> None:
    at = Operands(*cgutils.unpack_tuple(builder, operands))
    for shape in ((width, height) for width in _ROWS for height in range(1, _ROWS[width] + 1)):
        same = (
            builder.icmp_signed("==", x, x.type(y))
            for x, y in zip((lanes, rows), shape, strict=True)
        )
        with builder.if_then(builder.and_(*same)):
            # Constant steps free registers, and the weights' product is where the time goes.
            steps = {"depth_step": rows.type(1), "panel_step": rows.type(shape[0])}
            _emit_tile(builder, packed, *shape, at._replace(**steps) if packed else at)


_OPERANDS = types.UniTuple(types.int64, len(Operands._fields))
_TILE = instruction(types.void, types.int64, types.int64, _OPERANDS)
_packed_tile, _float_tile = (_TILE(partial(_emit_any_tile, packed)) for packed in (True, False))


@kernel
def tile_rows(lanes: int) -> int:
    return _AVX2_ROWS if lanes == AVX2 else _AVX512_ROWS


@kernel
def multiply_panel(packed: bool, lanes: int, rows: int, at: Operands) -> None:
    """Any number of rows, in tiles of even height. They share the fetching of `ahead`."""
    tiles = -(-rows // tile_rows(lanes))
    ahead_step = -(-at.ahead_step // tiles)
    height, taller = divmod(rows, tiles)
    stop = 0
    for tile in range(tiles):
        first, stop = stop, stop + height + (tile < taller)
        operands = (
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
        if packed:
            _packed_tile(lanes, stop - first, operands)
        else:
            _float_tile(lanes, stop - first, operands)
