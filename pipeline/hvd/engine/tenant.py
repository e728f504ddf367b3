"""All that a decoder knows of earlier text. One user's must not reach another's timing."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Self

from hvd.allocation.context import LearnedState
from hvd.base.settings import CacheSettings
from hvd.bundle.manifest import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.last_turn import LastTurn


@dataclass(frozen=True)
class Tenant:
    cache: SuffixCache
    lessons: LearnedState
    last_turn: LastTurn = field(default_factory=LastTurn)

    @classmethod
    def of(cls, settings: CacheSettings, warm: WarmCache, learns: bool = True) -> Self:
        """`warm` is copied."""
        return cls(
            SuffixCache(settings, warm.outputs, learns),
            LearnedState(deepcopy(warm.successors), learns),
        )

    @property
    def learns(self) -> bool:
        return self.cache.learns

    def contents(self) -> WarmCache:
        return WarmCache(list(self.cache.outputs), self.lessons.successors)
