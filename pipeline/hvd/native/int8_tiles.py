"""Multiplies a few rows of int8 blocks by a panel of int8 weights.

For each block of inputs, a panel has one vector of scales, packed as bfloat16 weights are, and then
two vectors for every four inputs. A block's sum is an exact integer, and the blocks are added in
order, so a row's result depends neither on the other rows nor on the instructions.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from hvd.base.jit import kernel
from hvd.native import int8_blocks as blocks
from hvd.native.processor import AVX512, Processor, this_processor
from hvd.native.tiles import OPERANDS, ROWS, Operands, TileFrame, split_bfloat16, tile_of, tile_rows
from hvd.native.vectors import WORD, broadcast, call, instruction, prefetch

PANEL_VECTORS = 1 + 2 * blocks.CODE_WORDS  # for each block
_LINE = 16  # words


class Dot:
    """A block's sums, in 16 bits for each half of it. They may wrap, since the last ones fit."""

    offset = blocks.HALF_OFFSETS

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.lanes, self.words = builder, lanes, ir.VectorType(WORD, lanes)

    def add(self, sums: Any, weights: Any, inputs: Any) -> Any:
        name = "avx512.pmaddubs.w.512" if self.lanes == AVX512 else "avx2.pmadd.ub.sw"
        sums, operands = self._cut(sums, 16), (self._cut(weights, 8), self._cut(inputs, 8))
        products = call(self.builder, f"llvm.x86.{name}", sums.type, *operands)
        return self.builder.bitcast(self.builder.add(sums, products), self.words)

    def finish(self, sums: Any) -> Any:
        name = "avx512.pmaddw.d.512" if self.lanes == AVX512 else "avx2.pmadd.wd"
        sums = self._cut(sums, 16)
        ones = sums.type([1] * sums.type.count)
        return call(self.builder, f"llvm.x86.{name}", self.words, sums, ones)

    def _cut(self, words: Any, bits: int) -> Any:
        return self.builder.bitcast(words, ir.VectorType(ir.IntType(bits), self.lanes * 32 // bits))


class VnniDot(Dot):
    offset = blocks.WHOLE_OFFSET

    def add(self, sums: Any, weights: Any, inputs: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"  # also AVX-VNNI's, at 256 bits
        return call(self.builder, name, self.words, sums, weights, inputs)

    def finish(self, sums: Any) -> Any:
        return sums


def _emit_tile(builder: Any, dot: Dot, rows: int, at: Operands) -> None:
    lanes, number = dot.lanes, at.depth.type
    frame = TileFrame(builder, lanes, rows, at, in_memory=lanes != AVX512)
    lines = -(-PANEL_VECTORS * lanes // _LINE)
    ahead = cgutils.alloca_once_value(builder, frame.element(at.ahead, number(0), number(0)))
    ahead_step = builder.sdiv(builder.add(at.ahead_step, number(lines - 1)), number(lines))
    with cgutils.for_range(builder, at.depth) as loop:
        first_word = builder.mul(loop.index, number(blocks.BLOCK_WORDS))
        panel = frame.element(at.panel, number(PANEL_VECTORS * lanes), loop.index)
        panel = builder.bitcast(panel, dot.words.as_pointer())

        def of_panel(vector: int) -> Any:
            return builder.load(builder.gep(panel, [number(vector)]), align=4)

        def of_row(start: Any, word: int) -> Any:
            value = builder.load(builder.gep(builder.gep(start, [first_word]), [number(word)]))
            return builder.bitcast(_in_order(builder, broadcast(builder, value, lanes)), dot.words)

        sums = [[of_row(start, dot.offset)] * 2 for start in frame.starts]
        for word in range(blocks.CODE_WORDS):
            for _ in range(word, lines, blocks.CODE_WORDS):
                prefetch(builder, builder.load(ahead))
                builder.store(builder.gep(builder.load(ahead), [ahead_step]), ahead)
            weights = [of_panel(1 + 2 * word + half) for half in range(2)]
            for start, pair in zip(frame.starts, sums, strict=True):
                inputs = of_row(start, word)
                for half in range(2):
                    pair[half] = _in_order(builder, dot.add(pair[half], weights[half], inputs))
        scales = split_bfloat16(builder, of_panel(0))
        for start, pair, totals in zip(frame.starts, sums, frame.sums, strict=True):
            own = builder.bitcast(of_row(start, blocks.SCALE), frame.floats)
            for integers, scale, total in zip(pair, scales, totals, strict=True):
                whole = builder.sitofp(dot.finish(integers), frame.floats)
                frame.accumulate(total, whole, builder.fmul(own, scale))
    frame.finish()


def _in_order(builder: Any, vector: Any) -> Any:
    """Hides it from LLVM, which would regroup the additions and run out of registers."""
    return builder.asm(ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], True)


def emit_any_tile(
    builder: Any, rows: Any, operands: Any, processor: Processor | None = None
) -> None:
    """Only for one processor, as LLVM cannot compile the instructions of another."""
    processor, at = (
        processor or this_processor(),
        Operands(*cgutils.unpack_tuple(builder, operands)),
    )
    if lanes := processor.lanes:
        dot = (VnniDot if processor.has_vnni else Dot)(builder, lanes)
        for height in range(1, ROWS[lanes] + 1):
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(height))):
                _emit_tile(builder, dot, height, at)


_tile = instruction(types.void, types.int64, OPERANDS)(emit_any_tile)


@kernel
def multiply_int8_panel(lanes: int, rows: int, at: Operands) -> None:
    """`at.depth` counts blocks."""
    tiles = -(-rows // tile_rows(lanes))
    for tile in range(tiles):
        height, operands = tile_of(at, rows, tile, tiles)
        _tile(height, operands)
