"""What a request returns."""

from dataclasses import dataclass, field
from typing import Self

from hvd.base.tree import DRAFT_SOURCES, Source
from hvd.requests.request import Request
from hvd.requests.rules import FinishReason


@dataclass(frozen=True)
class Stats:
    cycles: int  # the target's forward passes, the prompt's included
    cache_cycles: int  # those that verified the cache's draft, or any tree of hvd_tree
    drafted: int
    accepted: int  # without the one token that the target adds in every cycle
    seconds: float
    accepted_by_source: dict[str, int] = field(default_factory=dict, hash=False)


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
        self.source = "drafter" if source in ("recycling", "text") else source
        return self


def result_of(request: Request, text: str | None = None) -> Result:
    cycles = request.cycles
    sources = [source for cycle in cycles for source in cycle.sources]
    stats = Stats(
        cycles=len(cycles),
        cache_cycles=sum(cycle.source in ("cache", "merged") for cycle in cycles),
        drafted=sum(cycle.drafted for cycle in cycles),
        accepted=sum(len(cycle.tokens) - 1 for cycle in cycles),
        seconds=sum(cycle.seconds for cycle in cycles),
        accepted_by_source={source: sources.count(source) for source in DRAFT_SOURCES},
    )
    return Result(request.output, text, request.finish_reason or "length", stats)
