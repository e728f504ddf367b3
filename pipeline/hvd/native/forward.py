"""All layers of one pass. Every thread runs `work`, and they meet after each step."""

import math

from hvd.base.jit import Record, kernel
from hvd.native.attention import attend, head_memory
from hvd.native.compact import multiply
from hvd.native.job import JOB, LAYER, QUERIES, ROW, TAP
from hvd.native.vectors import WIDTH, claim, exp, fused, load, record, run, splat, store, total

STEPS = 9  # of a layer
NORM, QKV, ROTATE, ATTEND, OUTPUT, MLP_NORM, GATE_UP, GATE, DOWN = range(STEPS)


@kernel
def _normalise(source: int, weight: int, size: int, epsilon: float, result: int) -> None:
    squares = splat(0.0)
    for index in range(0, size, WIDTH):
        squares = fused(load(source + index), load(source + index), squares)
    scale = splat(1 / math.sqrt(total(squares) / size + epsilon))
    for index in range(0, size, WIDTH):
        store(result + index, load(source + index) * scale * load(weight + index))


@kernel
def _add_residual(job: Record, row: int) -> None:
    for index in range(row * job.size, (row + 1) * job.size, WIDTH):
        store(job.hidden + index, load(job.hidden + index) + load(job.wide + index))


@kernel
def _copy(source: int, size: int, result: int) -> None:
    for index in range(0, size, WIDTH):
        store(result + index, load(source + index))


@kernel
def _tap(job: Record, layer: int, row: int) -> None:
    for tap in range(job.tap_count):
        if record(TAP, job.taps, tap).layer == layer:
            column = (row * job.tap_count + tap) * job.size
            _copy(job.hidden + row * job.size, job.size, job.tapped + column)


@kernel
def _rotate_and_store(job: Record, layer: int, qk_norm: int, row: int) -> None:
    dim, half, heads = job.dim, job.dim // 2, job.heads + 2 * job.kv_heads
    cosines, token = job.rotation + row * dim, record(ROW, job.rows, row)
    for head in range(heads):
        start = job.wide + (row * heads + head) * dim
        if head < job.heads + job.kv_heads:
            if qk_norm:
                _normalise(start, qk_norm + head * dim, dim, job.epsilon, start)
            for index in range(0, half, WIDTH):
                low, high = load(start + index), load(start + half + index)
                cos, sin = load(cosines + index), load(cosines + half + index)
                store(start + index, low * cos - high * sin)
                store(start + half + index, high * cos + low * sin)
        if head >= job.heads:
            memory = head_memory(job, token, layer, head - job.heads)
            _copy(start, dim, memory + token.slot * dim)


@kernel
def _gate(job: Record, inner: int, row: int) -> None:
    gates = job.wide + 2 * row * inner
    for index in range(0, inner, WIDTH):
        gate = load(gates + index)
        opened = gate / (splat(1.0) + exp(splat(0.0) - gate))
        store(job.narrow + row * inner + index, opened * load(gates + inner + index))


@kernel
def _step(job: Record, number: int, step: int, counter: int, scratch: int) -> None:
    layer = record(LAYER, job.layers, number)
    if step in (QKV, OUTPUT):
        matrix = layer.qkv if step == QKV else layer.output
        multiply(matrix, job.narrow, job.wide, job.row_count, counter)
    elif step in (GATE_UP, DOWN):
        matrix = layer.gate_up if step == GATE_UP else layer.down
        multiply(matrix, job.narrow, job.wide, job.row_count, counter)
    elif step == ATTEND:
        head, part = divmod(claim(counter), job.query_count)
        while head < job.kv_heads:
            attend(job, number, head, record(QUERIES, job.queries, part), scratch)
            head, part = divmod(claim(counter), job.query_count)
    else:
        row = claim(counter)
        while row < job.row_count:
            if step == ROTATE:
                _rotate_and_store(job, number, layer.qk_norm, row)
            elif step == GATE:
                _gate(job, layer.down.depth, row)
            else:
                if number or step == MLP_NORM:
                    _add_residual(job, row)
                if step == NORM:
                    _tap(job, number, row)
                weight = layer.attention_norm if step == NORM else layer.mlp_norm
                start = row * job.size
                _normalise(job.hidden + start, weight, job.size, job.epsilon, job.narrow + start)
            row = claim(counter)


def work(where: int) -> None:
    """The last hidden state is `job.hidden` plus `job.wide`."""
    job = record(JOB, where, 0)
    steps = job.layer_count * STEPS
    scratch = job.scratch + claim(job.counters + steps) * job.scratch_size
    for step in range(steps):
        _step(job, step // STEPS, step % STEPS, job.counters + step, scratch)
        run(job.barrier)
