"""All that a decoder knows of earlier text. One user's must not reach another's timing."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Self

from hvd.bundle import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd.last_turn import LastTurn
from hvd.lessons import Lessons
from hvd.settings import CacheSettings


@dataclass(frozen=True)
class Memory:
    cache: SuffixCache
    lessons: Lessons
    last_turn: LastTurn = field(default_factory=LastTurn)

    @classmethod
    def of(cls, settings: CacheSettings, warm: WarmCache, learns: bool = True) -> Self:
        """`warm` is copied."""
        return cls(
            SuffixCache(settings, warm.outputs, learns), Lessons(deepcopy(warm.successors), learns)
        )

    @property
    def learns(self) -> bool:
        return self.cache.learns

    def contents(self) -> WarmCache:
        return WarmCache(list(self.cache.outputs), self.lessons.successors)
