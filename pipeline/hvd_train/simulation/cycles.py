"""Walks a policy along a known trace, to count and cost its cycles without decoding."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from typing import Self

import numpy as np

from hvd.allocation.costs import PassCosts
from hvd.allocation.growth import LARGEST_TREE
from hvd.base.settings import LONGEST_DRAFT
from hvd.base.tree import Tree


@dataclass
class Offers:
    """What one draft source offers at each position of a trace."""

    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    trees: list[Tree] = field(default_factory=list)  # of a fallback

    def add(self, tree: Tree, continuation: Iterable[int]) -> None:
        self.drafted.append(len(tree) - 1)
        self.accepted.append(len(tree.path_along(continuation)) - 1)
        self.trees.append(tree)


@dataclass(frozen=True)
class Course:
    """One trace, and everything that a policy can meet on it."""

    workload: str
    cache: Offers
    fallback: Offers
    payoffs: dict[str, list[float]]  # by the method that goes by them


@dataclass
class Tally:
    tokens: int = 0
    cycles: int = 0
    cache_cycles: int = 0
    cost: float = 0.0

    @classmethod
    def total(cls, tallies: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*map(astuple, tallies), strict=True)))


@dataclass(frozen=True)
class CostModel:
    """In any one unit."""

    sizes: Sequence[int]  # numbers of draft tokens, ascending
    passes: Sequence[float]  # the cost of verifying each
    drafter: float  # of one proposal
    in_seconds: bool = False
    branches: bool = True  # whether the target can verify trees

    @classmethod
    def linear(cls, token: float, drafter: float) -> Self:
        return cls([0, LONGEST_DRAFT], [1, 1 + token * LONGEST_DRAFT], drafter)

    def of_trees(self) -> PassCosts:
        return PassCosts(by_size=np.interp(range(LARGEST_TREE), self.sizes, self.passes).tolist())


def simulate(courses: Iterable[Course], method: str, threshold: float, costs: CostModel) -> Tally:
    """Mirrors `Policy.allocate`."""
    uses_drafter = method not in ("greedy", "suffix")
    passes = np.interp(range(LONGEST_DRAFT + 1), costs.sizes, costs.passes).tolist()
    tally = Tally()
    for course in courses:
        cache, fallback, payoffs = course.cache, course.fallback, course.payoffs.get(method)
        position, length = 0, len(cache.drafted)
        while position < length:
            drafted = accepted = 0
            if payoffs and cache.drafted[position] and payoffs[position] >= threshold:
                drafted, accepted = cache.drafted[position], cache.accepted[position]
                tally.cache_cycles += 1
            elif uses_drafter:
                drafted, accepted = fallback.drafted[position], fallback.accepted[position]
                tally.cost += costs.drafter
            tally.cycles += 1
            tally.cost += passes[drafted]
            position += accepted + 1
        tally.tokens += length
    return tally
