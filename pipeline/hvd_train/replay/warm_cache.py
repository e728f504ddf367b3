"""What a decoder knows before its first request. It comes from training traces alone."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from hvd.bundle.owned_cache import OwnedCache, RecyclingRows
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.automaton import Ints
from hvd.cache.retrieval.store import MOST_STORED, KeyedTokens
from hvd.cache.successors import Successors
from hvd.native.logits import TOP_TOKENS
from hvd_train.common.corpus import Trace, stream_keys
from hvd_train.common.tables import TRACES, shards

_WHOLE_WEIGHT = 1 << 16  # of one occurrence of a token


def warm_cache(
    output: Path, traces: Sequence[Trace], max_tokens: int, vocabulary: int
) -> WarmCache:
    """From the text of all owners."""
    stored = owned_cache(output, traces, max_tokens, vocabulary)
    return stored.of(stored.owners, vocabulary)


def training_owners(traces: Iterable[Trace]) -> list[str]:
    return sorted({trace.request.owner for trace in traces if _is_training(trace)})


def owned_cache(
    output: Path, traces: Sequence[Trace], max_tokens: int, vocabulary: int
) -> OwnedCache:
    places = {owner: place for place, owner in enumerate(training_owners(traces))}
    owner_of = {it.request.id: places[it.request.owner] for it in traces if _is_training(it)}
    kept = [trace.request.id for trace in _newest(traces, min(max_tokens, MOST_STORED))]
    keyed = {
        name: KeyedTokens(tokens, keys[-len(tokens) :].copy())
        for name, tokens, keys in stream_keys(output, set(kept))
    }
    kept = [name for name in kept if name in keyed]
    rows = np.array([len(keyed[name].tokens) + 1 for name in kept], int)  # with the end mark
    newest = _newest(traces, max_tokens)
    return OwnedCache(
        list(places),
        [trace.output for trace in newest],
        np.array([owner_of[trace.request.id] for trace in newest], np.int32),
        KeyedTokens.joined(keyed[name] for name in kept),
        np.array([owner_of[name] for name in kept], np.int32).repeat(rows),
        _recycling_rows(output, owner_of, vocabulary),
    )


def _is_training(trace: Trace) -> bool:
    return trace.request.split == "train" and len(trace.output) > 0


def warm_outputs(traces: Iterable[Trace], max_tokens: int) -> list[Ints]:
    return [trace.output for trace in _newest(traces, max_tokens)]


def _newest(traces: Iterable[Trace], max_tokens: int) -> list[Trace]:
    """The newest training outputs that fit, oldest first. Without times, an even sample."""
    training = list(filter(_is_training, traces))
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
    """From the text of all owners."""
    as_one_owner = {trace.request.id: 0 for trace in traces if _is_training(trace)}
    return _recycling_rows(output, as_one_owner, vocabulary).table(vocabulary)


def _recycling_rows(output: Path, owner_of: Mapping[str, int], vocabulary: int) -> RecyclingRows:
    """For each owner and token, the target's mean prediction after it; in logs, what followed."""
    owners = pl.DataFrame(
        [list(owner_of), list(owner_of.values())],
        {"id": pl.String, "owner": pl.Int32},
        orient="col",
    )
    row, weight = ("owner", "token"), pl.col("weight")
    totals = pl.DataFrame(
        schema={"owner": pl.Int32, "token": pl.Int32, "successor": pl.Int32, "weight": pl.Int64}
    )
    for path in shards(output / "traces"):
        traces = pl.DataFrame(TRACES.read(path)).join(owners, "id")
        pairs = pl.concat([totals, _predictions(traces)])
        totals = pairs.group_by(*row, "successor").agg(weight.sum())
    totals = totals.sort(*row, "weight", "successor", descending=[False, False, True, False])
    best = (
        totals.with_columns(total=weight.sum().over(row))
        .filter(pl.col("token") < vocabulary, pl.col("successor") < vocabulary)
        .with_columns(rank=pl.int_range(pl.len()).over(row))
        .filter(pl.col("rank") < TOP_TOKENS)
    )
    firsts = best.filter(rank=0)
    table = Successors.empty(len(firsts))
    places = (best["rank"] == 0).to_numpy().cumsum() - 1, best["rank"].to_numpy()
    table.ids[places] = best["successor"].to_numpy()
    table.probabilities[places] = (best["weight"] / best["total"]).to_numpy()
    weights = (firsts["total"].to_numpy() / _WHOLE_WEIGHT).astype(np.float32)
    return RecyclingRows(firsts["token"].to_numpy(), *table, weights, firsts["owner"].to_numpy())


def _predictions(rows: pl.DataFrame) -> pl.DataFrame:
    """Weights are whole numbers, so that their sums do not depend on the order of the rows."""
    logged = rows.filter(pl.col("top_ids").is_null()).select("id", "owner", successor="output_ids")
    logged = logged.explode("successor").select(
        "owner",
        token=pl.col("successor").shift().over("id"),
        successor="successor",
        weight=pl.lit(_WHOLE_WEIGHT, pl.Int64),
    )
    scored = rows.drop_nulls("top_ids").explode("output_ids", "top_ids", "top_probs")
    scored = scored.select(
        "owner", "top_ids", "top_probs", token=pl.col("output_ids").shift().over("id")
    )
    scored = scored.explode("top_ids", "top_probs").select(
        "owner",
        "token",
        successor="top_ids",
        weight=(pl.col("top_probs") * _WHOLE_WEIGHT).cast(pl.Int64),
    )
    return pl.concat([logged, scored]).drop_nulls().filter(pl.col("weight") > 0)
