"""All that one tenant remembers of earlier text. It must not reach another tenant's timing."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hvd.allocation.context import DraftContext, LearnedState
from hvd.allocation.policy import Policy
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.retrieval.store import KeyedTokens, StateStore
from hvd.cache.suffix_cache import NO_HINTS, Hints, SuffixCache, Tokens

if TYPE_CHECKING:
    from hvd.base.settings import CacheSettings


class Tenant:
    def __init__(
        self, settings: "CacheSettings", warm: WarmCache, learns: bool = True, room: int = 0
    ) -> None:
        """It starts from a copy of `warm`, with `room` for more, or else for half as much again."""
        self.learns = learns
        room = learns * (room or sum(map(len, warm.outputs)) // 2)  # growing would stall a step
        self.cache = SuffixCache(settings, warm.outputs, learns, is_gradual=True, room=room)
        self.states = StateStore(warm.states, settings.max_tokens)
        self._start = None if learns else warm  # where each request's own learning begins
        self.learned = LearnedState.of(warm, learns)
        self.drafting_seconds = 0.0  # that the drafter last took for one request

    def open(
        self, policy: Policy, prompt: Tokens, max_length: int, hints: Hints = NO_HINTS, **how: Any
    ) -> DraftContext:
        """A tenant that does not learn still lets each request learn for itself."""
        learned = LearnedState.of(self._start) if self._start else self.learned
        reading = policy.reading(learned)
        lookup = self.cache.open(prompt, hints, reading) if reading else None
        context = DraftContext(int(prompt[-1]), len(prompt), max_length, learned, lookup, **how)
        policy.begin(context)
        return context

    def close(self, context: DraftContext) -> None:
        if context.lookup:
            self.cache.close(context.lookup)
            if self.learns and context.retrieval:
                output = context.retrieval.own.held.last(len(context.lookup.output))
                self.states.extend(KeyedTokens.joined([output]))

    def contents(self) -> WarmCache:
        learned, savings = self.learned, np.array(self.learned.drafter_budget.savings)
        known = list(self.cache.outputs), learned.successors, learned.calibration, savings
        return WarmCache(*known, self.states.held, text_model=learned.text_model)
