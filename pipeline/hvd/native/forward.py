"""One whole pass. Every thread runs `work`, and takes whatever part of a step is left.

A step ends when its parts are done, not when all threads have come, so a thread that the system has
put aside is not waited for, unless it holds a part.
"""

import math

from hvd.base.jit import Record, kernel
from hvd.native.attention import attend, head_memory
from hvd.native.compact import count_claims, multiply
from hvd.native.int8_blocks import quantize_inputs
from hvd.native.job import JOB, LAYER, QUERIES, ROW, TAP
from hvd.native.vectors import (
    WIDTH,
    claim,
    exp,
    fused,
    load,
    pause,
    peek,
    publish,
    record,
    run,
    splat,
    store,
    store_halves,
    total,
)

STEPS = 9  # of a layer
NORM, QKV, ROTATE, ATTEND, OUTPUT, MLP_NORM, GATE_UP, GATE, DOWN = range(STEPS)
LAST_STEPS = 2  # the final norm and the logits, in the places of a further layer's first two
COUNTER_WORDS = 16  # a cache line for each step: its claims, and then its finished parts
_SPINS = 2000  # before a waiting thread offers its processor, perhaps to the one it waits for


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
def _tap(job: Record, layer: int, row: int, state: int) -> None:
    for tap in range(job.tap_count):
        if record(TAP, job.taps, tap).layer == layer:
            column = (row * job.tap_count + tap) * job.size
            _copy(state, job.size, job.tapped + column)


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
            slot = head_memory(job, token, layer, head - job.heads) + token.slot * job.stored
            if job.stored == dim:
                _copy(start, dim, slot)
            else:
                for index in range(0, dim, WIDTH):
                    store_halves(slot + index // 2, load(start + index))


@kernel
def _gate(job: Record, inner: int, row: int) -> None:
    gates = job.wide + 2 * row * inner
    for index in range(0, inner, WIDTH):
        gate = load(gates + index)
        opened = gate / (splat(1.0) + exp(splat(0.0) - gate))
        store(job.narrow + row * inner + index, opened * load(gates + inner + index))


@kernel
def _hand_on(job: Record, row: int, size: int) -> None:
    """A row of `job.narrow` is ready for the next matrix."""
    if job.blocks:
        quantize_inputs(job.narrow, row * size, size, job.blocks)


@kernel
def _finish_row(job: Record, row: int) -> None:
    state, node = job.hidden + row * job.size, record(ROW, job.rows, row).node
    _add_residual(job, row)
    _normalise(state, job.final_norm, job.size, job.epsilon, state)
    _tap(job, job.layer_count, row, state)
    if node >= 0:
        _copy(state, job.size, job.narrow + node * job.size)
        _hand_on(job, node, job.size)


@kernel
def _step_row(job: Record, number: int, step: int, row: int) -> None:
    layer, start = record(LAYER, job.layers, number), row * job.size
    if number == job.layer_count:
        _finish_row(job, row)
    elif step == ROTATE:
        _rotate_and_store(job, number, layer.qk_norm, row)
    elif step == GATE:
        _gate(job, layer.down.depth, row)
        _hand_on(job, row, layer.down.depth)
    else:
        if number or step == MLP_NORM:
            _add_residual(job, row)
        if step == NORM:
            _tap(job, number, row, job.hidden + start)
        weight = layer.attention_norm if step == NORM else layer.mlp_norm
        _normalise(job.hidden + start, weight, job.size, job.epsilon, job.narrow + start)
        _hand_on(job, row, job.size)


@kernel
def _step(job: Record, number: int, step: int, counter: int, scratch: int) -> tuple[int, int]:
    """Returns the parts that this thread has done, and how many the step has."""
    layer, inputs = record(LAYER, job.layers, number), job.blocks or job.narrow
    if step in (QKV, OUTPUT, GATE_UP, DOWN):
        rows, outputs = job.row_count, job.wide
        if number == job.layer_count:
            matrix, rows, outputs = job.head, job.node_count, job.logits
        elif step in (QKV, OUTPUT):
            matrix = layer.qkv if step == QKV else layer.output
        else:
            matrix = layer.gate_up if step == GATE_UP else layer.down
        return multiply(matrix, inputs, outputs, rows, counter), count_claims(matrix, rows)
    parts = job.kv_heads * job.query_count if step == ATTEND else job.row_count
    part, done = claim(counter), 0
    while part < parts:
        if step == ATTEND:
            head, panel = divmod(part, job.query_count)
            attend(job, number, head, record(QUERIES, job.queries, panel), scratch)
        else:
            _step_row(job, number, step, part)
        part, done = claim(counter), done + 1
    return done, parts


def work(where: int) -> None:
    job = record(JOB, where, 0)
    steps = job.layer_count * STEPS + LAST_STEPS
    thread = claim(job.counters + steps * COUNTER_WORDS)
    scratch = job.scratch + thread * job.scratch_size
    for step in range(steps):
        counter = job.counters + step * COUNTER_WORDS
        done, parts = _step(job, step // STEPS, step % STEPS, counter, scratch)
        publish(counter + 1, done)
        if thread and done:  # others that want this processor can have it while it holds no part
            run(job.give_way)
        spins = 0
        while peek(counter + 1) < parts:
            pause()
            spins += 1
            if spins % _SPINS == 0:
                run(job.give_way)
