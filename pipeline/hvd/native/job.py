"""What the threads of one pass are told. Arrays are given by their places."""

import numpy as np

from hvd.native.compact import MATRIX, integers

LAYER = np.dtype(
    [
        *((name, MATRIX) for name in ("qkv", "output", "gate_up", "down")),
        *integers("attention_norm", "qk_norm", "mlp_norm"),
    ],
    align=True,
)

# One token. Its sequence's `memory` is [layers, 2 * kv_heads, capacity, dim], and its key goes to
# `slot`. It attends to the first `trunk` slots, to itself, and to its ancestors by `parent` row.
ROW = np.dtype(integers("memory", "capacity", "slot", "trunk", "parent"), align=True)

# Up to a panel's width of one sequence's queries. Query n is row n // group's, for each key head.
QUERIES = np.dtype(integers("first", "count"), align=True)

TAP = np.dtype(integers("layer"), align=True)

JOB = np.dtype(
    [
        *integers("layers", "layer_count", "rows", "row_count", "queries", "query_count"),
        *integers("size", "heads", "kv_heads", "dim", "lanes"),
        ("epsilon", np.float64),
        *integers("hidden", "rotation"),  # a row each: the state, and cosines then sines
        *integers("narrow", "wide"),  # what the matrices read and write
        *integers("taps", "tap_count", "tapped"),
        *integers("scratch", "scratch_size", "zeros"),  # the scratch has a row for each thread
        *integers("counters", "barrier"),
    ],
    align=True,
)
