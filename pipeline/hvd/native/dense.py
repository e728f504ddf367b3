"""Dense layers for the tiny networks that run at every node of a draft.

Both kernels work on panels of 64 outputs, whose sums stay in registers.
"""

from typing import Any

import numpy as np

from hvd.base.jit import kernel
from hvd.native.arrays import aligned_zeros
from hvd.native.vectors import (
    WIDTH,
    Vector,
    fused,
    high_halves,
    larger,
    load,
    low_halves,
    read,
    splat,
    store,
)

PANEL = 4 * WIDTH


def whole_panels(outputs: int) -> int:
    return -(-outputs // PANEL) * PANEL


def panels(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """From [outputs, inputs]. Each panel holds its biases, and then a row for each input."""
    padded = np.zeros((whole_panels(len(bias)), 1 + weight.shape[1]), np.float32)
    padded[: len(bias)] = np.column_stack([bias, weight])
    return _aligned(padded.reshape(-1, PANEL, padded.shape[1]).transpose(0, 2, 1))


def compact_panels(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Like `panels`, but a row holds the weights of two inputs as bfloat16, which halves a read."""
    words = panels(weight, bias).view(np.uint32).reshape(-1, 1 + weight.shape[1], PANEL)
    halves = (words[:, 1:] + 0x8000) >> 16
    pairs = halves[:, ::2] | halves[:, 1::2] << 16
    return _aligned(np.concatenate([words[:, :1], pairs], 1).view(np.float32))


def _aligned(array: np.ndarray) -> np.ndarray:
    copy = aligned_zeros(array.shape)
    copy[:] = array
    return copy.ravel()


@kernel
def _load_panel(place: int) -> Any:
    return load(place), load(place + WIDTH), load(place + 2 * WIDTH), load(place + 3 * WIDTH)


@kernel
def _add_scaled(sums: Any, row: Any, scale: Vector) -> Any:
    return (
        fused(row[0], scale, sums[0]),
        fused(row[1], scale, sums[1]),
        fused(row[2], scale, sums[2]),
        fused(row[3], scale, sums[3]),
    )


@kernel
def _store_panel(place: int, sums: Any, least: Vector) -> None:
    store(place, larger(sums[0], least))
    store(place + WIDTH, larger(sums[1], least))
    store(place + 2 * WIDTH, larger(sums[2], least))
    store(place + 3 * WIDTH, larger(sums[3], least))


@kernel
def multiply_two(
    weights: int, read_inputs: Any, outputs: int, first: int, into: int, stride: int
) -> int:
    """A layer and its ReLU for two rows, `stride` apart. Returns the place after its weights.

    `read_inputs` lists the places within a row that the layer's inputs stand at.
    """
    for panel in range(0, outputs, PANEL):
        one = other = _load_panel(weights)
        for at in read_inputs:
            weights += PANEL
            row = _load_panel(weights)
            one = _add_scaled(one, row, splat(read(first + at)))
            other = _add_scaled(other, row, splat(read(first + stride + at)))
        weights += PANEL
        _store_panel(into + panel, one, splat(0.0))
        _store_panel(into + stride + panel, other, splat(0.0))
    return weights


@kernel
def multiply_compact(weights: int, inputs: int, outputs: int, row: int, into: int) -> None:
    """One row by `compact_panels`."""
    zero = splat(0.0)
    for panel in range(0, outputs, PANEL):
        even, odd = _load_panel(weights), (zero, zero, zero, zero)
        for at in range(row, row + inputs, 2):
            weights += PANEL
            a, b, c, d = _load_panel(weights)
            lows = low_halves(a), low_halves(b), low_halves(c), low_halves(d)
            highs = high_halves(a), high_halves(b), high_halves(c), high_halves(d)
            even = _add_scaled(even, lows, splat(read(at)))
            odd = _add_scaled(odd, highs, splat(read(at + 1)))
        weights += PANEL
        _store_panel(into + panel, _add_scaled(even, odd, splat(1.0)), splat(-np.inf))
