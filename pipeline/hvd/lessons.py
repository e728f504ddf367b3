"""What drafters have learnt from earlier requests."""

from dataclasses import dataclass, field

from hvd.guidance import Guidance
from hvd.successors import Successors


@dataclass(frozen=True)
class Lessons:
    successors: Successors
    learns: bool = False  # whether a request may add to them
    guidance: Guidance = field(default_factory=Guidance)
