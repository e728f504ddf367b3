"""Replays a sample of the traces for the acceptance predictor: a row per candidate token."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from hvd.base.constants import LARGEST_TREE
from hvd.cache.automaton import Ints
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.sources import CandidateSources
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import SuffixCache
from hvd.native.logits import Predictions
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, read_predictions, read_traces
from hvd_train.common.files import unit_hash
from hvd_train.common.progress import progress
from hvd_train.common.tables import CANDIDATES
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.replay.states import STATES_PER_ROW_GROUP, plan_folds, token_classes
from hvd_train.replay.warm_cache import warm_outputs, warm_successors
from hvd_train.simulation.cursor import lookups


def write_candidates(config: Config, output: Path, folder: Path) -> None:
    classes = token_classes(target_tokenizer(config.target))
    vocabulary = target_config(config.target).vocab_size
    folds = plan_folds(read_traces(output), config.replay.folds, config.export.warm_cache)
    budget = max(1, config.replay.candidate_tokens // config.replay.folds)
    with progress("replay (candidates)", config.replay.folds + 1) as advance:
        for name, traces, known in folds:
            if name == "test" or not traces:
                continue
            sample = _sample(traces, budget)
            cache = SuffixCache(config.cache, warm_outputs(known, config.cache.max_tokens))
            lasting = warm_successors(output, known, vocabulary)
            predictions = read_predictions(output, sample)
            tables = list(_replay(sample, cache, lasting, classes, {}))
            # With and without the target's predictions, so that one predictor serves both cases.
            if predictions:
                tables += _replay(sample, cache, lasting, classes, predictions)
            rows = pa.concat_tables([CANDIDATES.schema.empty_table(), *tables]).combine_chunks()
            CANDIDATES.write(folder / f"{name}.parquet", rows, STATES_PER_ROW_GROUP)
            advance(1)


def _sample(traces: Sequence[Trace], tokens: int) -> list[Trace]:
    """Conversations from their first turn, chosen whatever their order."""
    conversations = {
        unit_hash("candidates", name): list(turns)
        for name, turns in groupby(traces, lambda trace: trace.request.conversation)
    }
    sample: list[Trace] = []
    for trace in (trace for _, turns in sorted(conversations.items()) for trace in turns):
        if tokens <= 0:
            break
        sample.append(replace(trace, output=trace.output[:tokens]))
        tokens -= len(trace.output)
    return sample


def _replay(
    traces: Sequence[Trace],
    cache: SuffixCache,
    lasting: Successors,
    classes: TokenClasses,
    predictions: dict[str, Predictions],
) -> Iterator[pa.Table]:
    for trace, lookup in lookups(cache, traces):
        name = trace.request.id
        rng = np.random.default_rng(int(unit_hash(name, bool(predictions)) * 2**52))
        sources = CandidateSources(lookup, lasting, classes)
        rows = candidate_rows(sources, trace.output, predictions.get(name), rng)
        if len(trace.output):
            features, accepted = map(np.concatenate, zip(*rows, strict=True))
            columns = dict(zip(CANDIDATE_FEATURES, features.T, strict=True))
            ids = pa.repeat(name, len(accepted))
            yield pa.table({"id": ids, **columns, "accepted": accepted}, CANDIDATES.schema)


def candidate_rows(
    sources: CandidateSources, output: Ints, known: Predictions | None, rng: np.random.Generator
) -> Iterator[tuple[Floats, np.ndarray]]:
    """Each position is met once, as a node of a path that is cut at a random depth.

    The depth is drawn without a look at the output, so it tells the predictor nothing of the label.
    """
    tokens, at = [sources.lookup.last_token, *output.tolist()], 0
    while at < len(output):
        depth = min(LARGEST_TREE, rng.zipf(1.4))
        features, accepted, covered = sources.along(np.array(output[at : at + depth]))
        yield features, accepted
        rows, at = slice(at, at + covered), at + covered
        sources.lookup.extend(output[rows].tolist())
        if known:
            sources.observe(tokens[rows], known.rows(rows), range(covered), lasts=False)
