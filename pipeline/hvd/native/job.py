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
# Its logits are row `node` of the pass's, or are not wanted if that is negative.
ROW = np.dtype(integers("memory", "capacity", "slot", "trunk", "parent", "node"), align=True)

# Up to a panel's width of one sequence's queries. Query n is row n // group's, for each key head.
QUERIES = np.dtype(integers("first", "count"), align=True)

TAP = np.dtype(integers("layer"), align=True)

JOB = np.dtype(
    [
        *integers("layers", "layer_count", "rows", "row_count", "queries", "query_count"),
        *integers("size", "heads", "kv_heads", "dim", "lanes"),
        *integers("stored"),  # the places of one key or value: `dim`, or half of it in float16
        ("head", MATRIX),
        *integers("final_norm", "node_count", "logits"),
        ("epsilon", np.float64),
        *integers("hidden", "rotation"),  # a row each: the state, and cosines then sines
        *integers("narrow", "wide"),  # what the matrices read and write
        *integers("blocks"),  # what int8 matrices read in place of `narrow`, or else 0
        *integers("taps", "tap_count", "tapped"),
        *integers("scratch", "scratch_size", "zeros"),  # the scratch has a row for each thread
        *integers("counters", "give_way"),
    ],
    align=True,
)
