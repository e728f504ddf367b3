"""All that one tenant remembers of earlier text. It must not reach another tenant's timing."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from hvd.allocation.context import DraftContext, LearnedState
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.suffix_cache import SuffixCache, Tokens
from hvd.engine.last_turn import LastTurn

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
        self.learned = LearnedState(deepcopy(warm.successors), learns)
        if warm.calibration is not None:
            self.learned.restore(warm.calibration)
        self.last_turn = LastTurn()

    def open(self, prompt: Tokens, max_length: int, uses_cache: bool, **how: Any) -> DraftContext:
        """A tenant that does not learn still lets each request learn for itself."""
        learned = self.learned if self.learns else LearnedState(self.learned.successors)
        lookup = self.cache.open(prompt) if uses_cache else None
        return DraftContext(int(prompt[-1]), len(prompt), max_length, learned, lookup, **how)

    def close(self, context: DraftContext) -> None:
        if context.lookup:
            self.cache.close(context.lookup)

    def contents(self) -> WarmCache:
        learned = self.learned
        return WarmCache(list(self.cache.outputs), learned.successors, learned.calibration)
