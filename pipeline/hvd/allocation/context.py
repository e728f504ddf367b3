"""What drafters have learnt from earlier requests."""

from dataclasses import dataclass, field

from hvd.allocation.drafter_budget import Guidance
from hvd.cache.successors import Successors


@dataclass(frozen=True)
class LearnedState:
    successors: Successors
    learns: bool = False  # whether a request may add to them
    guidance: Guidance = field(default_factory=Guidance)
