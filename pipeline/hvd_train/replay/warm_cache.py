"""What a decoder knows before its first request. It comes from training traces alone."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from hvd.bundle.warm_cache import WarmCache
from hvd.cache.automaton import Ints
from hvd.cache.retrieval.store import MOST_STORED, KeyedTokens
from hvd.cache.successors import Successors
from hvd.native.logits import TOP_TOKENS
from hvd_train.common.corpus import Trace, stream_keys
from hvd_train.common.tables import TRACES, shards


def warm_cache(
    output: Path, traces: Sequence[Trace], max_tokens: int, vocabulary: int
) -> WarmCache:
    kept = [trace.request.id for trace in _newest(traces, min(max_tokens, MOST_STORED))]
    keyed = {
        name: KeyedTokens(tokens, keys[-len(tokens) :].copy())
        for name, tokens, keys in stream_keys(output, set(kept))
    }
    states = KeyedTokens.joined(keyed[name] for name in kept if name in keyed)
    successors = warm_successors(output, traces, vocabulary)
    return WarmCache(warm_outputs(traces, max_tokens), successors, states=states)


def warm_outputs(traces: Iterable[Trace], max_tokens: int) -> list[Ints]:
    return [trace.output for trace in _newest(traces, max_tokens)]


def _newest(traces: Iterable[Trace], max_tokens: int) -> list[Trace]:
    """The newest training outputs that fit, oldest first. Without times, an even sample."""
    training = [trace for trace in traces if trace.request.split == "train"]
    # A group's name is a hash, and so a fixed shuffle.
    training.sort(
        key=lambda trace: (trace.request.time or 0, trace.request.group, trace.request.id)
    )
    kept = []
    for trace in reversed(training):
        if len(trace.output) <= max_tokens:
            max_tokens -= len(trace.output)
            kept.append(trace)
    return kept[::-1]


def warm_successors(output: Path, traces: Iterable[Trace], vocabulary: int) -> Successors:
    """For each token, the target's mean prediction after it; in logs, what followed it."""
    training = pl.Series(
        [trace.request.id for trace in traces if trace.request.split == "train"], dtype=pl.String
    )
    totals = pl.DataFrame(schema={"token": pl.Int32, "successor": pl.Int32, "weight": pl.Int64})
    for path in shards(output / "traces"):
        rows = pl.DataFrame(TRACES.read(path)).filter(pl.col("id").is_in(training.implode()))
        pairs = pl.concat([totals, _predictions(rows)])
        totals = pairs.group_by("token", "successor").agg(pl.col("weight").sum())
    totals = totals.sort("token", "weight", "successor", descending=[False, True, False])
    weight = pl.col("weight")
    best = totals.with_columns(probability=weight / weight.sum().over("token")).filter(
        pl.col("token") < vocabulary, pl.col("successor") < vocabulary
    )
    best = best.with_columns(rank=pl.int_range(pl.len()).over("token"))
    best = best.filter(pl.col("rank") < TOP_TOKENS)
    table = Successors.empty(vocabulary)
    places = best["token"].to_numpy(), best["rank"].to_numpy()
    table.ids[places] = best["successor"].to_numpy()
    table.probabilities[places] = best["probability"].to_numpy().astype(np.float32)
    return table


def _predictions(rows: pl.DataFrame) -> pl.DataFrame:
    """Weights are whole numbers, so that their sums do not depend on the order of the rows."""
    scale = 1 << 16
    logged = rows.filter(pl.col("top_ids").is_null()).select("id", successor="output_ids")
    logged = logged.explode("successor").select(
        token=pl.col("successor").shift().over("id"),
        successor="successor",
        weight=pl.lit(scale, pl.Int64),
    )
    scored = rows.drop_nulls("top_ids").explode("output_ids", "top_ids", "top_probs")
    scored = scored.select("top_ids", "top_probs", token=pl.col("output_ids").shift().over("id"))
    scored = scored.explode("top_ids", "top_probs").select(
        "token", successor="top_ids", weight=(pl.col("top_probs") * scale).cast(pl.Int64)
    )
    return pl.concat([logged, scored]).drop_nulls().filter(pl.col("weight") > 0)
