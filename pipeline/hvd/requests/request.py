"""A request, while it is decoded."""

from dataclasses import dataclass, field

from hvd.base.tree import Source
from hvd.cache.suffix_cache import Lookup
from hvd.requests.rules import FinishReason, Rules


@dataclass(frozen=True)
class Cycle:
    """A request's share of one pass of the target."""

    tokens: list[int]  # the accepted draft tokens, then one of the target's own
    sources: list[Source]  # of each of those
    source: Source
    drafted: int
    seconds: float  # of the whole pass, with its drafting
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then all that is committed
    rules: Rules
    lookup: Lookup | None = None  # while it runs, if the method reads the cache
    cycles: list[Cycle] = field(default_factory=list)

    @property
    def room(self) -> int:
        """The depth of the deepest draft that could be of use."""
        return self.rules.max_length - len(self.tokens) - 1

    @property
    def output(self) -> list[int]:
        return [token for cycle in self.cycles for token in cycle.tokens]
