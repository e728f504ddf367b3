"""Replays a sample of the traces for the acceptance predictor: a row per candidate token.

It meets them as decoding will: with a warm cache or a cold one, with or without the target's
predictions, its hidden states (which vLLM keeps to itself), and the offers of a model drafter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from hvd.base.constants import LARGEST_TREE
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.automaton import Ints
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.retrieval.search import Retrieval
from hvd.cache.retrieval.store import KeyedTokens, StateStore
from hvd.cache.sources import NO_OFFERS, CandidateSources
from hvd.cache.suffix_cache import SuffixCache
from hvd.native.logits import Predictions
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, read_predictions, read_states, read_traces
from hvd_train.common.files import unit_hash
from hvd_train.common.progress import progress
from hvd_train.common.tables import CANDIDATES
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.replay.offers import Offers, drafted_sample, load_offers
from hvd_train.replay.states import STATES_PER_ROW_GROUP, plan_folds, token_classes
from hvd_train.replay.warm_cache import warm_cache
from hvd_train.simulation.cursor import lookups, settled

_COLD_SHARE = 0.5  # of the conversations; the others are met without hidden states instead
_SERVED_SHARE = 0.5  # of those others; the rest lack the predictions too


def write_candidates(config: Config, output: Path, folder: Path) -> None:
    classes, offers = token_classes(target_tokenizer(config.target)), load_offers(config, output)
    folds = plan_folds(read_traces(output), config.replay.folds, config.export.warm_cache)
    with progress("replay (candidates)", config.replay.folds + 1) as advance:
        for name, traces, known in folds:
            if name == "test" or not traces:
                continue
            drafter = offers if name != "validation" else None
            tables = _replay_fold(config, output, classes, traces, known, drafter)
            rows = pa.concat_tables([CANDIDATES.schema.empty_table(), *tables]).combine_chunks()
            CANDIDATES.write(folder / f"{name}.parquet", rows, STATES_PER_ROW_GROUP)
            advance(1)


def _replay_fold(
    config: Config,
    output: Path,
    classes: TokenClasses,
    traces: Sequence[Trace],
    known: Sequence[Trace],
    offers: Callable[[Trace], Offers] | None,
) -> Iterator[pa.Table]:
    vocabulary = target_config(config.target).vocab_size
    warm, cold = (
        _Replay(SuffixCache(config.cache, it.outputs), it, StateStore(it.states), classes)
        for it in (
            warm_cache(output, known, config.cache.max_tokens, vocabulary),
            WarmCache.empty(vocabulary),
        )
    )
    sample = _sample(traces, max(1, config.replay.candidate_tokens // config.replay.folds))
    told = read_predictions(output, sample), read_states(output, sample)
    yield from warm.tables(sample, *told)
    yield from cold.tables([trace for trace in sample if _is_cold(trace)], *told)
    others = [trace for trace in sample if told[0] and not _is_cold(trace)]
    yield from warm.tables([it for it in others if _is_served(it)], told[0], {})
    yield from warm.tables([it for it in others if not _is_served(it)], {}, {})
    if offers:
        sample = drafted_sample(config, traces)
        told = read_predictions(output, sample), read_states(output, sample)
        for trace in sample:
            drafts = offers(trace)
            yield from warm.tables([trace], *told, drafts)
            if _is_cold(trace):
                yield from cold.tables([trace], *told, drafts)
            else:
                yield from warm.tables([trace], told[0], {}, drafts)


def _is_cold(trace: Trace) -> bool:
    return unit_hash("cold", trace.request.conversation) < _COLD_SHARE


def _is_served(trace: Trace) -> bool:
    return unit_hash("served", trace.request.conversation) < _SERVED_SHARE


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


@dataclass(frozen=True)
class _Replay:
    cache: SuffixCache
    warm: WarmCache
    store: StateStore
    classes: TokenClasses

    def tables(
        self,
        traces: Sequence[Trace],
        predictions: Mapping[str, Predictions],
        states: Mapping[str, KeyedTokens],
        offers: Offers = (),
    ) -> Iterator[pa.Table]:
        for trace, lookup in lookups(self.cache, traces):
            name, retrieval = trace.request.id, Retrieval(self.store)
            variant = bool(predictions), bool(offers), bool(self.warm.outputs)
            rng = np.random.default_rng(int(unit_hash(name, *variant) * 2**52))
            sources = CandidateSources(lookup, self.warm.successors, self.classes, retrieval)
            told = predictions.get(name), rng, states.get(name), offers
            if len(trace.output):
                rows = candidate_rows(sources, trace.output, *told)
                features, accepted = map(np.concatenate, zip(*rows, strict=True))
                columns = dict(zip(CANDIDATE_FEATURES, features.T, strict=True))
                ids = pa.repeat(name, len(accepted))
                yield pa.table({"id": ids, **columns, "accepted": accepted}, CANDIDATES.schema)


def candidate_rows(
    sources: CandidateSources,
    output: Ints,
    known: Predictions | None,
    rng: np.random.Generator,
    states: KeyedTokens | None = None,
    offers: Offers = (),
) -> Iterator[tuple[Floats, np.ndarray]]:
    """Each position is met once, as a node of a path that is cut at a random depth.

    The depth is drawn without a look at the output, so it tells the predictor nothing of the label.
    """
    tokens, at = [sources.lookup.last_token, *output.tolist()], 0
    while at < len(output):
        depth = min(LARGEST_TREE, rng.zipf(1.4))
        path = np.array(output[at : at + depth])
        features, accepted, covered = sources.along(path, offers[at] if offers else NO_OFFERS)
        yield features, accepted
        rows, at = slice(at, at + covered), at + covered
        sources.lookup.extend(output[rows].tolist())
        if states:
            sources.retrieval.own.extend(settled(states, len(output), rows.start, at))
        if known:
            sources.observe(tokens[rows], known.rows(rows), range(covered), lasts=False)
