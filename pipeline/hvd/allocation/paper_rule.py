"""Chooses each request's draft for the server's next step. vLLM verifies chains only."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.calibrator import Calibration
from hvd.allocation.costs import PassCosts
from hvd.allocation.tree_allocator import CandidateSources, Consult
from hvd.base.tree import Tree
from hvd.bundle.predictor import Predictor
from hvd.engine.methods import make_policy
from hvd.serving.head_schedule import Head


@dataclass(frozen=True)
class Need:
    """A request that can take a draft."""

    sources: CandidateSources
    room: int
    calibration: Calibration

    @property
    def root(self) -> int:
        return self.sources.lookup.last_token


@dataclass(frozen=True)
class Plan:
    chain: Tree
    steps: list[float]  # each draft token's chance given the one before, without calibration
    sources: list[str]


# By row: the chains, and their steps.
Chains = tuple[dict[int, Tree], dict[int, list[float]]]


class Planner:
    def __init__(self, predictor: Predictor, method: str, head: Head | None) -> None:
        # Without a head there is nothing to switch to, and the budget alone cuts the cache's draft.
        threshold = 0.0 if method == "hvd" and not head else None
        self._policy = make_policy(method, predictor, threshold)
        self._head = head
        self._allocator = None
        if method == "hvd_tree":
            self._allocator = predictor.allocator(PassCosts(by_size=[1]), branches=False)

    def plan(self, needs: Mapping[int, Need], costs: PassCosts) -> dict[int, Plan]:
        """Keys are rows of the batch."""
        head, guides = self._head, dict[int, Tree]()

        def consult(rows: Sequence[int]) -> tuple[Mapping[int, Tree], float]:
            assert head
            tokens, probabilities = head.drafts()
            for row in rows if tokens else ():
                root, room = needs[row].root, needs[row].room
                steps = [0.0 if math.isnan(step) else step for step in probabilities[row][:room]]
                guides[row] = Tree.chain(root, tokens[row][:room], "drafter", steps)
            return guides, head.asking / len(rows)

        choose = self._token_by_token if self._allocator else self._by_payoff
        chains, steps = choose(needs, costs, consult if head else None)
        plans = {
            row: Plan(chain, steps[row][: len(chain) - 1], _sources(chain, guides.get(row)))
            for row, chain in chains.items()
        }
        if head and guides:
            head.adjust(any(_agreed(chains[row], it) == len(it) - 1 for row, it in guides.items()))
        return plans

    def learn(
        self, sources: CandidateSources, calibration: Calibration, steps: list[float], accepted: int
    ) -> None:
        """`steps` are those of the verified part of the request's last plan."""
        guided = 0
        if self._allocator and self._head:
            nodes = sources.work.nodes[: len(steps) + 1]
            self._allocator.guidance.trust.learn(nodes, list(range(accepted + 1)))
            guided = int(nodes["signals"][1:, 0].sum())  # they lead the chain
        if accepted >= guided:
            calibration.learn(steps[guided:], accepted - guided)

    def _token_by_token(
        self, needs: Mapping[int, Need], costs: PassCosts, consult: Consult | None
    ) -> Chains:
        assert self._allocator
        sources = {row: need.sources for row, need in needs.items()}
        for need in needs.values():
            need.sources.correction = need.calibration.correction
        depths = {row: need.room for row, need in needs.items()}
        chains = replace(self._allocator, costs=costs).plan(sources, depths, consult)
        return chains, {row: sources[row].work.nodes["step"][1:].tolist() for row in chains}

    def _by_payoff(
        self, needs: Mapping[int, Need], costs: PassCosts, consult: Consult | None
    ) -> Chains:
        """The paper's rule."""
        chains = {
            row: self._policy.from_cache(need.root, need.sources.lookup, need.room)
            for row, need in needs.items()
        }
        if consult and (rest := [row for row in chains if len(chains[row]) == 1]):
            chains |= consult(rest)[0]
        steps = {}
        for row, chain in chains.items():
            steps[row] = [now / max(before, 1e-30) for before, now in pairwise(chain.chances)]
            calibrated = needs[row].calibration.apply(steps[row])
            chains[row] = Tree.chain(chain.tokens[0], chain.tokens[1:], chain.source, calibrated)
        contexts = {row: need.sources.lookup.length for row, need in needs.items()}
        return fit_budget(chains, contexts, costs), steps


def _sources(chain: Tree, guide: Tree | None) -> list[str]:
    """A token that several sources offer counts for the cache, or else for the head."""
    agreed = _agreed(chain, guide) if guide else 0
    return [
        "cache" if chain.source_of(node) == "cache" else "eagle3" if node <= agreed else "recycling"
        for node in range(1, len(chain))
    ]


def _agreed(chain: Tree, guide: Tree) -> int:
    return len(guide.path_along(chain.tokens[1:])) - 1
