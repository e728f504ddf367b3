"""Replays a sample of the traces for the acceptance predictor: a row per candidate token.

It meets them as decoding will: with a warm cache or a cold one, with or without the target's
predictions, its hidden states (which vLLM keeps to itself), the text model, and the offers of a
model drafter.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from hvd.bundle.warm_cache import WarmCache
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import TokenClasses
from hvd.cache.retrieval.search import Retrieval
from hvd.cache.retrieval.store import KeyedTokens, StateStore
from hvd.cache.sources import CandidateSources
from hvd.cache.suffix_cache import Reading, SuffixCache
from hvd.native.logits import Predictions
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, read_predictions, read_states, read_traces
from hvd_train.common.files import unit_hash
from hvd_train.common.progress import progress
from hvd_train.common.tables import CANDIDATES
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.replay.offers import Offers, drafted_sample, load_offers
from hvd_train.replay.paths import candidate_rows
from hvd_train.replay.states import STATES_PER_ROW_GROUP, plan_folds, token_classes
from hvd_train.replay.text_models import TextModels
from hvd_train.replay.warm_cache import warm_cache
from hvd_train.simulation.cursor import lookups
from hvd_train.simulation.loops import blank_loops

_COLD_SHARE = 0.5  # of the conversations; the others are met without hidden states instead
_SERVED_SHARE = 0.5  # of those others; the rest lack the predictions too
_TEXT_SHARE = 0.5  # of the calls that are met a second time; the rest lack the text model


def write_candidates(config: Config, output: Path, folder: Path) -> None:
    classes, offers = token_classes(target_tokenizer(config.target)), load_offers(config, output)
    known_traces, models = blank_loops(read_traces(output)), TextModels.load(config, output)
    folds = plan_folds(known_traces, config.replay.folds, config.export.warm_cache)
    with progress("replay (candidates)", config.replay.folds + 1) as advance:
        for name, traces, known in folds:
            if name == "test" or not traces:
                continue
            drafter = offers if name != "validation" else None
            tables = _replay_fold(config, output, classes, models, traces, known, drafter)
            rows = pa.concat_tables([CANDIDATES.schema.empty_table(), *tables]).combine_chunks()
            CANDIDATES.write(folder / f"{name}.parquet", rows, STATES_PER_ROW_GROUP)
            advance(1)


def _replay_fold(
    config: Config,
    output: Path,
    classes: TokenClasses,
    models: TextModels,
    traces: Sequence[Trace],
    known: Sequence[Trace],
    offers: Callable[[Trace], Offers] | None,
) -> Iterator[pa.Table]:
    vocabulary = target_config(config.target).vocab_size
    warm, cold = (
        _Replay(SuffixCache(config.cache, it.outputs), it, StateStore(it.states), classes, models)
        for it in (
            warm_cache(output, known, config.cache.max_tokens, vocabulary),
            WarmCache.empty(vocabulary),
        )
    )
    sample = _sample(traces, max(1, config.replay.candidate_tokens // config.replay.folds), models)
    told = read_predictions(output, sample), read_states(output, sample)
    yield from warm.tables(sample, *told)
    warm_again, cold_again = (replace(it, text_share=_TEXT_SHARE) for it in (warm, cold))
    yield from cold_again.tables([trace for trace in sample if _is_cold(trace)], *told)
    others = [trace for trace in sample if not _is_cold(trace)]
    if told[0]:
        yield from warm_again.tables([it for it in others if _is_served(it)], told[0], {})
        yield from warm_again.tables([it for it in others if not _is_served(it)], {}, {})
    elif models.shipped:
        yield from replace(warm, text_share=0).tables(
            [it for it in others if models.of(it)], {}, {}
        )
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


def _sample(traces: Sequence[Trace], tokens: int, models: TextModels) -> list[Trace]:
    """Conversations from their first turn, whatever their order. Those with a text model lead."""
    grouped = (list(turns) for _, turns in groupby(traces, lambda it: it.request.conversation))
    conversations = {
        (not models.of(turns[0]), unit_hash("candidates", turns[0].request.conversation)): turns
        for turns in grouped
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
    models: TextModels
    text_share: float = 1.0

    def tables(
        self,
        traces: Sequence[Trace],
        predictions: Mapping[str, Predictions],
        states: Mapping[str, KeyedTokens],
        offers: Offers = (),
    ) -> Iterator[pa.Table]:
        for trace, lookup in lookups(self.cache, traces, self._reading):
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

    def _reading(self, trace: Trace) -> Reading:
        has_text = unit_hash("text", trace.request.id) < self.text_share
        return Reading(drafts=False, text_model=self.models.of(trace) if has_text else None)
