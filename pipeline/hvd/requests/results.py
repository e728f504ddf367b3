"""What a request returns."""

from dataclasses import dataclass
from typing import Self

from hvd.base.tree import Source
from hvd.requests.request import Request
from hvd.requests.rules import FinishReason


@dataclass(frozen=True)
class Stats:
    cycles: int  # the target's forward passes, the prompt's included
    cache_cycles: int  # those that verified a draft from the cache
    drafted: int
    accepted: int  # without the one token that the target adds in every cycle
    seconds: float


@dataclass(frozen=True)
class Result:
    token_ids: list[int]  # the new tokens, with the end token if one was generated
    text: str | None  # None without a tokenizer
    finish_reason: FinishReason
    stats: Stats


class Piece(str):
    """Streamed text that knows which source drafted it."""

    source: Source = "none"

    def by(self, source: Source) -> Self:
        self.source = source
        return self


def result_of(request: Request, text: str | None = None) -> Result:
    cycles = request.cycles
    stats = Stats(
        cycles=len(cycles),
        cache_cycles=sum(cycle.source == "cache" for cycle in cycles),
        drafted=sum(cycle.drafted for cycle in cycles),
        accepted=sum(len(cycle.tokens) - 1 for cycle in cycles),
        seconds=sum(cycle.seconds for cycle in cycles),
    )
    return Result(request.output, text, cycles[-1].finish_reason or "length", stats)
