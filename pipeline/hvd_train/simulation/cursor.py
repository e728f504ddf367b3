"""Takes the suffix cache to the start of each known trace, and retrieval along it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from hvd.base.settings import CacheSettings
from hvd.cache.automaton import Ints
from hvd.cache.retrieval.store import KeyedTokens
from hvd.cache.suffix_cache import IndexedPrefix, Lookup, Reading, SuffixCache
from hvd_train.common.corpus import Trace, whole_prompts


def indexed_prompts(
    settings: CacheSettings, traces: Iterable[Trace]
) -> Iterator[tuple[Trace, Ints, IndexedPrefix]]:
    """Each trace with its whole prompt. The turns of a conversation share one index."""
    for _, grouped in groupby(traces, lambda trace: trace.request.conversation):
        turns = list(grouped)
        requests = [trace.request for trace in turns]
        repeated = [request.shared_prefix for request in requests[1:]] + [None]
        prefix = None
        for trace, prompt, again in zip(turns, whole_prompts(requests), repeated, strict=True):
            if prefix is None or prefix.length > trace.request.shared_prefix:
                prefix = IndexedPrefix(settings, len(prompt))
            prefix.extend(prompt[prefix.length : again])
            yield trace, prompt, prefix


def lookups(
    cache: SuffixCache, traces: Iterable[Trace], reading: Callable[[Trace], Reading]
) -> Iterator[tuple[Trace, Lookup]]:
    """Each at the end of its prompt, and open until the next. All meet `cache` as it is now."""
    for trace, prompt, prefix in indexed_prompts(cache.settings, traces):
        with cache.trial(prompt, prefix, reading(trace)) as lookup:
            yield trace, lookup


def settled(states: KeyedTokens, outputs: int, first: int, end: int) -> KeyedTokens:
    """The keys that a pass brings which commits these output tokens. The first reads the prompt."""
    of_prompt = len(states.tokens) - outputs
    return states.rows(slice(of_prompt + first if first else 0, of_prompt + end))
