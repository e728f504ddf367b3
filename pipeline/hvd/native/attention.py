"""Attention over a tree, for a panel of queries that share a key head.

Scores lie key by key with a lane for each query, so the softmax needs no sums across lanes. A
masked key adds an exact zero, so a token's result is the same in any tree.
"""

import math

from hvd.base.jit import Record, kernel
from hvd.native.int8_blocks import quantize_inputs
from hvd.native.job import ROW
from hvd.native.tiles import Operands, multiply_panel
from hvd.native.vectors import (
    WIDTH,
    exp,
    larger,
    load,
    load_halves,
    read,
    record,
    splat,
    store,
    write,
)

_KEYS_PER_BLOCK = 48  # a block of keys or values stays in the L1 cache


def scratch_size(dim: int, lanes: int, span: int) -> int:
    return 2 * lanes * (2 * dim + 1 + span) + _KEYS_PER_BLOCK * dim


@kernel
def head_memory(job: Record, row: Record, layer: int, head: int) -> int:
    """Values follow keys, as heads from `kv_heads` on."""
    place: int = row.memory + (layer * 2 * job.kv_heads + head) * row.capacity * job.stored
    return place


@kernel
def _as_floats(job: Record, stored: int, count: int, spare: int) -> int:
    """The place of so many keys or values in float32."""
    if job.stored == job.dim:
        return stored
    for index in range(0, count * job.dim, WIDTH):
        store(spare + index, load_halves(stored + (index >> 1)))
    return spare


@kernel
def _mask(rows: int, row: int, scores: int, step: int, span: int) -> None:
    ancestor = record(ROW, rows, row)
    for key in range(span - 1, ancestor.trunk - 1, -1):
        if key == ancestor.slot:
            ancestor = record(ROW, rows, ancestor.parent)
        else:
            write(scores + key * step, -math.inf)


@kernel
def _exponentiate(scores: int, step: int, span: int, scale: float, sums: int) -> None:
    highest, total = splat(-math.inf), splat(0.0)
    for key in range(span):
        highest = larger(highest, load(scores + key * step))
    for key in range(span):
        weights = exp((load(scores + key * step) - highest) * splat(scale))
        store(scores + key * step, weights)
        total = total + weights
    store(sums, total)


@kernel
def _score(job: Record, keys: int, span: int, panel: int, scores: int, spare: int) -> None:
    dim, width = job.dim, 2 * job.lanes
    for first in range(0, span, _KEYS_PER_BLOCK):
        count = min(_KEYS_PER_BLOCK, span - first)
        operands = Operands(
            depth=dim,
            inputs=_as_floats(job, keys + first * job.stored, count, spare),
            row_step=dim,
            depth_step=1,
            panel=panel,
            panel_step=width,
            initial=job.zeros,
            initial_step=0,
            outputs=scores + first * width,
            output_step=width,
            ahead=keys + (first + count) * job.stored,
            ahead_step=count * job.stored // dim,
        )
        multiply_panel(False, job.lanes, count, operands)


@kernel
def _mix(
    job: Record, values: int, span: int, weights: int, queries: int, mixed: int, spare: int
) -> None:
    dim, width = job.dim, 2 * job.lanes
    for first in range(0, span, _KEYS_PER_BLOCK):
        count = min(_KEYS_PER_BLOCK, span - first)
        block = _as_floats(job, values + first * job.stored, count, spare)
        for column in range(0, dim, width):
            operands = Operands(
                depth=count,
                inputs=weights + first * width,
                row_step=1,
                depth_step=width,
                panel=block + column,
                panel_step=dim,
                initial=mixed + column if first else job.zeros,
                initial_step=dim if first else 0,
                outputs=mixed + column,
                output_step=dim,
                ahead=values + (first + count + column * count // dim) * job.stored,
                ahead_step=width * job.stored // dim,
            )
            multiply_panel(False, job.lanes, queries, operands)


@kernel
def attend(job: Record, layer: int, head: int, queries: Record, scratch: int) -> None:
    """Reads the queries from `job.wide`, and writes their results to `job.narrow`."""
    dim, width, group = job.dim, 2 * job.lanes, job.heads // job.kv_heads
    panel, mixed, sums = scratch, scratch + dim * width, scratch + 2 * dim * width
    spare = sums + width
    scores = spare + _KEYS_PER_BLOCK * dim
    last = record(ROW, job.rows, (queries.first + queries.count - 1) // group)
    span, keys = last.slot + 1, head_memory(job, last, layer, head)
    values = head_memory(job, last, layer, job.kv_heads + head)

    for lane in range(width):
        row, member = divmod(queries.first + min(lane, queries.count - 1), group)
        query = job.wide + (row * (job.heads + 2 * job.kv_heads) + head * group + member) * dim
        for index in range(dim):
            write(panel + index * width + lane, read(query + index))
    _score(job, keys, span, panel, scores, spare)
    for lane in range(queries.count):
        _mask(job.rows, (queries.first + lane) // group, scores + lane, width, span)
    for lane in range(0, queries.count, WIDTH):
        _exponentiate(scores + lane, width, span, 1 / math.sqrt(dim), sums + lane)
    _mix(job, values, span, scores, queries.count, mixed, spare)
    for lane in range(queries.count):
        row, member = divmod(queries.first + lane, group)
        first, total = (row * job.heads + head * group + member) * dim, splat(read(sums + lane))
        for index in range(0, dim, WIDTH):
            store(job.narrow + first + index, load(mixed + lane * dim + index) / total)
        if job.blocks:
            quantize_inputs(job.narrow, first, dim, job.blocks)
