"""What a request returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from hvd.engine import Cycle
from hvd.rules import FinishReason


@dataclass(frozen=True)
class Stats:
    cycles: int  # the target's forward passes, the prompt's included
    cache_cycles: int  # those that verified a draft from the cache
    drafted: int
    accepted: int  # without the one token that the target adds in every cycle
    seconds: float

    @classmethod
    def of(cls, cycles: Sequence[Cycle], seconds: float) -> Self:
        return cls(
            cycles=len(cycles),
            cache_cycles=sum(cycle.source == "cache" for cycle in cycles),
            drafted=sum(cycle.drafted for cycle in cycles),
            accepted=sum(len(cycle.tokens) - 1 for cycle in cycles),
            seconds=seconds,
        )


@dataclass(frozen=True)
class Result:
    token_ids: list[int]  # the new tokens, with the end token if one was generated
    text: str | None  # None without a tokenizer
    finish_reason: FinishReason
    stats: Stats
