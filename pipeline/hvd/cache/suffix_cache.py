"""The global index of outputs, and each request's view of it."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hvd.cache import state as kernels
from hvd.cache.automaton import START, Ints, Place, add_tokens
from hvd.cache.drafting import draft_limits
from hvd.cache.features import FEATURE_NAMES, Floats, TokenClasses
from hvd.cache.index import Index
from hvd.cache.text_model import TextModel
from hvd.native.arrays import ArrayTable

if TYPE_CHECKING:
    from hvd.base.settings import CacheSettings

Tokens = Sequence[int] | Ints

# Eviction rebuilds the index, so it frees a share at once: the cost per token stays constant.
KEPT_ON_EVICTION = 0.75
_REBUILT_PER_STEP = 512  # tokens
_REBUILT_PER_NEW_TOKEN = 4  # on top of those, so that it is done before the next eviction
_FIRST_OUTPUT_ROOM = 512
_LEAD_IN = 16  # tokens of the prompt's end, after which a prediction is indexed


class Hints(NamedTuple):
    """Text besides the prompt that the output may copy from. The model never sees it."""

    prediction: Tokens = ()  # which the output is expected to resemble from its start
    passages: Sequence[Tokens] = ()


NO_HINTS = Hints()


class Reading(NamedTuple):
    """What a look-up keeps up to date, besides its place in both indexes."""

    drafts: bool = True  # the cache's own draft, which the tree allocator has no use for
    text_model: TextModel | None = None


DRAFTS_ONLY = Reading()


class IndexedPrefix:
    """The start of a prompt. The turns of a conversation share one, so it is indexed once."""

    def __init__(self, settings: "CacheSettings", capacity: int) -> None:
        self.index = Index(capacity + _FIRST_OUTPUT_ROOM)
        self.place = START
        self.length = 0
        self._depth = settings.max_depth

    def extend(self, tokens: Tokens) -> None:
        self.index.make_room(len(tokens))
        self.place = add_tokens(self.index.automaton, self.place, _as_ints(tokens), self._depth)
        self.length += len(tokens)

    def add_beside(self, tokens: Tokens) -> None:
        self.index.make_room(len(tokens))
        add_tokens(self.index.automaton, START, _as_ints(tokens), self._depth)


class Lookup:
    """One request. After every change it holds the cache's draft for the next position."""

    def __init__(
        self,
        prompt: Tokens,
        prefix: IndexedPrefix,
        cache: "SuffixCache",
        writes: bool,
        reading: Reading,
    ) -> None:
        self.output: list[int] = []
        self.scratch: tuple[Floats, Floats] | None = None  # its payoff predictor's
        self._request, self.shared = prefix.index, cache.index
        self._writes, self._kept_alive = writes, (cache.limits, reading.text_model)
        self.state = state = np.zeros(1, kernels.STATE)
        state["only_reads"], state["only_matches"] = not writes, not reading.drafts
        state["request"], state["shared"] = self._request.table.address, self.shared.table.address
        state["limits"] = cache.limits.address
        state["min_probability"] = cache.settings.min_probability
        state["text_model"] = reading.text_model.table.address if reading.text_model else 0
        # The model's pass empties the processor's caches, and numpy's indexing is a lot of code.
        draft = state["draft"]
        self._score, self._length = draft["score"].data, draft["length"].data
        self._tokens = draft["tokens"][0].data
        self._request.make_room(len(prompt) - prefix.length)
        kernels.start(state, _as_ints(prompt), prefix.place)

    @property
    def score(self) -> float:
        """The sum of the draft's token probabilities; 0 if there is no draft."""
        return float(self._score[0])

    @property
    def draft(self) -> list[int]:
        tokens: list[int] = self._tokens[: self._length[0]].tolist()
        return tokens

    @property
    def last_token(self) -> int:
        return int(self.state["cursor"]["token"][0])

    def extend(self, tokens: Sequence[int]) -> None:
        self.make_room(len(tokens))
        kernels.advance(self.state, _as_ints(tokens))
        self.output.extend(tokens)

    def replay(self, output: Ints, token_classes: TokenClasses) -> tuple[Floats, Ints]:
        """Extend by `output`; return the features and accepted length before each of its tokens."""
        features = np.empty((len(output), len(FEATURE_NAMES)), np.float32)
        accepted = np.empty(len(output), np.int32)
        self.make_room(len(output))
        kernels.replay(self.state, _as_ints(output), token_classes, features, accepted)
        self.output.extend(output.tolist())
        return features, accepted

    def replay_hints(self, output: Ints) -> Ints:
        """Extend by `output`; return the text model's hint and situation before each token."""
        hints = np.empty((len(output), 2), np.int32)
        self.make_room(len(output))
        kernels.replay_hints(self.state, _as_ints(output), hints)
        self.output.extend(output.tolist())
        return hints

    def make_room(self, tokens: int) -> None:
        self._request.make_room(tokens)
        self.shared.make_room(tokens if self._writes else 0)


class SuffixCache:
    """Keeps at most `max_tokens` tokens of finished outputs. Open requests see each other's too.

    If it `is_gradual`, the old index serves on after an eviction, until `rebuild_some` has made
    the new one. The first index has `room` for so many more tokens before it must be copied.
    """

    def __init__(
        self,
        settings: "CacheSettings",
        outputs: Iterable[Tokens] = (),
        learns: bool = True,
        is_gradual: bool = False,
        room: int = 0,
    ) -> None:
        self.settings = settings
        self.learns = learns
        self.outputs = deque(_as_ints(output) for output in outputs)  # oldest first
        self._stored = sum(len(output) for output in self.outputs)
        self.limits = ArrayTable(draft_limits(settings))
        self._is_gradual = is_gradual
        self._unindexed = deque[Ints]()  # the outputs that the next index still lacks
        self.index: Index
        self._next: Index | None = None
        self._evict(settings.max_tokens, room + _FIRST_OUTPUT_ROOM)
        self._rebuild(sys.maxsize)

    def open(
        self, prompt: Tokens, hints: Hints = NO_HINTS, reading: Reading = DRAFTS_ONLY
    ) -> Lookup:
        """A copy resumes at the first occurrence, so a prediction comes first and passages last."""
        hinted = len(hints.prediction) + sum(map(len, hints.passages))
        prefix = IndexedPrefix(self.settings, len(prompt) + hinted)
        if len(hints.prediction):
            prefix.add_beside([*prompt[-_LEAD_IN:], *hints.prediction])
        for passage in hints.passages:
            prefix.extend(prompt[prefix.length :])
            prefix.add_beside(passage)
        return Lookup(prompt, prefix, self, self.learns, reading)

    def close(self, lookup: Lookup) -> None:
        if self.learns and lookup.output:
            # A request that began before the last eviction wrote to an older index.
            self.remember(lookup.output, is_indexed=lookup.shared is self.index)

    def remember(self, output: Tokens, is_indexed: bool = False) -> None:
        self.outputs.append(_as_ints(output))
        self._stored += len(output)
        most = self.settings.max_tokens
        if self._stored > most:
            # With room up to the next eviction, as an index that grows stalls too.
            self._evict(int(most * KEPT_ON_EVICTION), int(most * (1 - KEPT_ON_EVICTION) * 1.5))
            self._rebuild(_REBUILT_PER_STEP)  # a small cache need not wait for a step
        elif self._next:
            self._unindexed.append(self.outputs[-1])
        elif not is_indexed:
            self._add(self.index, self.outputs[-1])
        if not self._is_gradual:
            self._rebuild(sys.maxsize)

    def rebuild_some(self, new_tokens: int) -> None:
        """Once in a step, in which all requests together have gained so many tokens."""
        self._rebuild(_REBUILT_PER_STEP + _REBUILT_PER_NEW_TOKEN * new_tokens)

    @contextmanager
    def trial(
        self, prompt: Tokens, prefix: IndexedPrefix | None = None, reading: Reading = DRAFTS_ONLY
    ) -> Iterator[Lookup]:
        """A request that leaves the cache and `prefix` as it found them. No other may be open."""
        prefix = prefix or IndexedPrefix(self.settings, len(prompt))
        prefix.index.begin_journal()
        self.index.begin_journal()
        try:
            yield Lookup(prompt, prefix, self, True, reading)
        finally:
            prefix.index.undo()
            self.index.undo()

    def _evict(self, most_tokens: int, spare_room: int) -> None:
        while self._stored > most_tokens:
            self._stored -= len(self.outputs.popleft())
        self._next, self._unindexed = Index(self._stored + spare_room), self.outputs.copy()
        self._next_place = START

    def _rebuild(self, tokens: int) -> None:
        """Up to so many go into the next index, if one is being made."""
        if index := self._next:
            while self._unindexed and tokens > 0:
                output = self._unindexed.popleft()
                place = self._add(index, output[:tokens], self._next_place)
                if len(output) > tokens:
                    self._unindexed.appendleft(output[tokens:])
                self._next_place = place if len(output) > tokens else START
                tokens -= len(output)
            if not self._unindexed:
                self.index, self._next = index, None

    def _add(self, index: Index, tokens: Ints, place: Place = START) -> Place:
        index.make_room(len(tokens))
        return add_tokens(index.automaton, place, tokens, self.settings.max_depth)


def _as_ints(tokens: Tokens) -> Ints:
    # Always a writable copy: numba would compile again for a read-only array.
    return np.array(tokens, np.int32)
