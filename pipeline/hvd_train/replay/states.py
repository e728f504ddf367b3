"""Looks the cache up at every position of every trace, for features and labels."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from hvd.base.settings import CacheSettings
from hvd.bundle.manifest import Bundle
from hvd.cache.automaton import Ints
from hvd.cache.features import COLUMN, FEATURE_NAMES, Floats, TokenClasses, classify_tokens
from hvd.cache.suffix_cache import Reading, SuffixCache
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, first_sessions, read_traces
from hvd_train.common.files import unit_hash
from hvd_train.common.progress import note, progress
from hvd_train.common.tables import REPLAY
from hvd_train.common.target import target_tokenizer
from hvd_train.common.workers import run_tasks
from hvd_train.replay.text_models import TextModels
from hvd_train.replay.warm_cache import warm_outputs
from hvd_train.simulation.cursor import lookups
from hvd_train.simulation.loops import blank_loops

STATES_PER_SHARD = 1_200_000  # each indexes its history anew
STATES_PER_ROW_GROUP = 16_384  # training shuffles row groups
_DISTINCTIVE_OUTPUT = 16  # tokens; shorter ones repeat by chance
_NONE = TextModels()


@dataclass(frozen=True)
class Shard:
    """Whole conversations, and the global index that they meet."""

    name: str
    traces: Sequence[Trace]
    warm_outputs: Sequence[Ints]


def token_classes(tokenizer: Any) -> TokenClasses:
    return classify_tokens(tokenizer.batch_decode([[token] for token in range(len(tokenizer))]))


def write_replay(config: Config, output: Path, folder: Path, bundle: Bundle | None = None) -> None:
    """With a `bundle`, all traces are tests of its cache."""
    traces = blank_loops(read_traces(output))
    classes = token_classes(target_tokenizer(config.target))
    settings = bundle.manifest.cache if bundle else config.cache
    if bundle:
        warm = bundle.warm_cache(bundle.manifest.target.vocab_size)
        _warn_of_known_outputs(traces, warm.outputs)
        planned = cut_shards("test", traces, warm.outputs)
        models = TextModels(warm.text_model)
    else:
        models = TextModels.load(config, output)
        planned = plan_shards(
            traces,
            config.replay.folds,
            settings.max_tokens,
            config.export.warm_cache,
            config.replay.train_tokens,
        )
    shards = list(planned)

    def work(shard: Shard) -> tuple[str, pa.Table]:
        return shard.name, replay_shard(shard, settings, classes, models)

    states = sum(len(trace.output) for shard in shards for trace in shard.traces)
    with progress("replay", states) as advance:
        for name, table in run_tasks(lambda: work, shards, config.ray, gpu=False):
            REPLAY.write(folder / f"{name}.parquet", table, STATES_PER_ROW_GROUP)
            advance(len(table))
    note(f"replay: {states} states")


def _warn_of_known_outputs(traces: Sequence[Trace], warm: Sequence[Ints]) -> None:
    known = {output.tobytes() for output in warm if len(output) >= _DISTINCTIVE_OUTPUT}
    if count := sum(trace.output.tobytes() in known for trace in traces):
        note(
            f"Warning: {count} of {len(traces)} outputs are already in the bundle's cache. If it "
            "was trained on these prompts, the figures flatter it; give only new ones."
        )


def plan_folds(
    traces: Sequence[Trace], folds: int, ships_warm: bool = True
) -> Iterator[tuple[str, list[Trace], list[Trace]]]:
    """Each part's name, its traces, and the traces that its caches know.

    A training trace meets only other folds, or it would find itself in the cache.
    """
    by_fold: list[list[Trace]] = [[] for _ in range(folds)]
    for trace in traces:
        if trace.request.split == "train":
            by_fold[int(unit_hash("fold", trace.request.group) * folds)].append(trace)
    for number, fold in enumerate(by_fold):
        others = [trace for other in by_fold if other is not fold for trace in other]
        yield f"train-{number:02}", fold, others
    shipped = [trace for fold in by_fold for trace in fold] if ships_warm else []
    for split in ("validation", "test"):
        yield split, [trace for trace in traces if trace.request.split == split], shipped


def plan_shards(
    traces: Sequence[Trace],
    folds: int,
    cache_tokens: int,
    ships_warm: bool = True,
    train_tokens: int | None = None,
) -> Iterator[Shard]:
    """Only `train_tokens` of the training traces are replayed, though their caches know all."""
    replayed = first_sessions(
        [it for it in traces if it.request.split == "train"], train_tokens or sys.maxsize
    )
    for name, part, known in plan_folds(traces, folds, ships_warm):
        kept = [it for it in part if it.request.split != "train" or it.request.group in replayed]
        yield from cut_shards(name, kept, warm_outputs(known, cache_tokens))


def cut_shards(name: str, traces: Sequence[Trace], warm: Sequence[Ints]) -> Iterator[Shard]:
    first = states = number = 0
    for index, trace in enumerate(traces):
        if states >= STATES_PER_SHARD and trace.request.turn == 0:
            yield Shard(f"{name}-{number:04}", traces[first:index], warm)
            first, states, number = index, 0, number + 1
        states += len(trace.output)
    if traces:
        yield Shard(f"{name}-{number:04}", traces[first:], warm)


def replay_traces(
    cache: SuffixCache, traces: Sequence[Trace], classes: TokenClasses, models: TextModels = _NONE
) -> Iterator[tuple[Floats, Ints]]:
    """Each trace's features and accepted lengths."""
    opened = lookups(cache, traces, lambda trace: Reading(text_model=models.of(trace)))
    return (lookup.replay(trace.output, classes) for trace, lookup in opened)


def replay_shard(
    shard: Shard, settings: CacheSettings, classes: TokenClasses, models: TextModels = _NONE
) -> pa.Table:
    cache, traces = SuffixCache(settings, shard.warm_outputs), shard.traces
    features, accepted = map(
        np.concatenate, zip(*replay_traces(cache, traces, classes, models), strict=True)
    )
    lengths = np.array([len(trace.output) for trace in traces])
    owner = np.repeat(np.arange(len(traces)), lengths)
    position = np.arange(len(owner)) - (np.cumsum(lengths) - lengths)[owner]
    was_cut = np.array([trace.was_cut for trace in traces])[owner]
    columns = {
        "id": pa.array([trace.request.id for trace in traces]).take(owner),
        "position": position,
        "split": pa.array([trace.request.split for trace in traces]).take(owner),
        **dict(zip(FEATURE_NAMES, features.T, strict=True)),
        "accepted_length": accepted,
        "cut_short": was_cut & (position + features[:, COLUMN.draft_length] > lengths[owner]),
    }
    return pa.table(columns, REPLAY.schema)
