"""Machine code that multiplies float32 rows by bfloat16 weights, a register tile at a time.

The weights lie in *panels* of `2 * lanes` outputs. For each input, a panel has one vector of
32-bit words: output j's weight in the low half of word j, and output `lanes + j`'s in the high
half. So a shift and a mask widen them to float32, exactly.
"""

from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

# A job is these numbers as int64. The three matrices are given by their addresses.
JOB = ("claimed", "inputs", "weights", "outputs", "rows", "depth", "panels")

_TILES_PER_BLOCK = 8  # a block's inputs stay in the L2 cache while the panels go by
_PANELS_PER_CLAIM = 4

_BYTE, _WORD, _FLOAT = ir.IntType(8), ir.IntType(32), ir.FloatType()


class Tile(NamedTuple):
    """Its sums fill most of the vector registers: two for each row."""

    rows: int
    lanes: int


AVX2, AVX512 = Tile(rows=6, lanes=8), Tile(rows=8, lanes=16)


@cache
def compile_worker(tile: Tile) -> Any:
    """A C function of a job's address. Any number of threads may run it on one job."""
    multiply_tile = _tile_intrinsic(tile)
    next_claim: Any = intrinsic(_fetch_and_increment)
    tile_rows, block_rows = tile.rows, tile.rows * _TILES_PER_BLOCK
    vector_bytes = 4 * tile.lanes

    def work(job: Any) -> None:
        inputs, weights, outputs = job[1], job[2], job[3]
        rows, depth, panels = job[4], job[5], job[6]
        panel_bytes, input_bytes = depth * vector_bytes, depth * 4
        output_bytes = panels * 2 * vector_bytes
        claims_per_block = -(-panels // _PANELS_PER_CLAIM)
        while True:
            block, claim = divmod(next_claim(job), claims_per_block)
            first_row, first_panel = block * block_rows, claim * _PANELS_PER_CLAIM
            if first_row >= rows:
                return
            count = min(block_rows, rows - first_row)
            tiles = -(-count // tile_rows)
            # Each tile fetches its share of the next panel, so that memory and arithmetic overlap.
            stride = -(-vector_bytes // tiles)
            for panel in range(first_panel, min(panels, first_panel + _PANELS_PER_CLAIM)):
                for number in range(tiles):
                    start, stop = count * number // tiles, count * (number + 1) // tiles
                    multiply_tile(
                        stop - start,
                        depth,
                        inputs + (first_row + start) * input_bytes,
                        weights + panel * panel_bytes,
                        outputs + (first_row + start) * output_bytes + panel * 2 * vector_bytes,
                        output_bytes,
                        weights + (panel + 1) * panel_bytes + number * stride * depth,
                        stride,
                    )

    cfunc: Any = numba.cfunc
    return cfunc(types.void(types.CPointer(types.int64)), error_model="numpy")(work)


def _fetch_and_increment(typing: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


def _tile_intrinsic(tile: Tile) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        wanted, *others = arguments
        for rows in range(1, tile.rows + 1):
            with builder.if_then(builder.icmp_signed("==", wanted, wanted.type(rows))):
                _emit_tile(builder, Tile(rows, tile.lanes), *others)

    def multiply_tile(
        typing: Any,
        rows: Any,
        depth: Any,
        inputs: Any,
        panel: Any,
        outputs: Any,
        output_bytes: Any,
        ahead: Any,
        stride: Any,
    ) -> Any:
        return types.void(*[types.int64] * 8), emit

    return intrinsic(multiply_tile)


def _emit_tile(
    builder: Any,
    tile: Tile,
    depth: Any,
    inputs: Any,
    panel: Any,
    outputs: Any,
    output_bytes: Any,
    ahead: Any,
    stride: Any,
) -> None:
    """Every sum runs over the inputs in order, so a row's result does not depend on the others."""
    floats, words = ir.VectorType(_FLOAT, tile.lanes), ir.VectorType(_WORD, tile.lanes)
    number = depth.type

    def pointer(address: Any, kind: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])

    def call(name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        return builder.call(function, arguments)

    def broadcast(value: Any) -> Any:
        first = builder.insert_element(floats(None), value, _WORD(0))
        return builder.shuffle_vector(first, first, words(None))

    sums = [
        [cgutils.alloca_once_value(builder, floats(None)) for _ in range(2)]
        for _ in range(tile.rows)
    ]
    with cgutils.for_range(builder, depth) as loop:
        later = pointer(ahead, _BYTE, builder.mul(loop.index, stride))
        call("llvm.prefetch.p0", ir.VoidType(), later, _WORD(0), _WORD(2), _WORD(1))  # into L2
        both = builder.load(pointer(panel, words, loop.index), align=4)
        low = builder.bitcast(builder.shl(both, words([16] * tile.lanes)), floats)
        high = builder.bitcast(builder.and_(both, words([-(1 << 16)] * tile.lanes)), floats)
        for row, totals in enumerate(sums):
            place = builder.add(loop.index, builder.mul(depth, number(row)))
            value = broadcast(builder.load(pointer(inputs, _FLOAT, place)))
            for weights, total in zip((low, high), totals, strict=True):
                fused = f"llvm.fma.v{tile.lanes}f32"
                builder.store(call(fused, floats, value, weights, builder.load(total)), total)
    for row, totals in enumerate(sums):
        start = builder.add(outputs, builder.mul(output_bytes, number(row)))
        for half, total in enumerate(totals):
            builder.store(builder.load(total), pointer(start, floats, number(half)), align=4)
