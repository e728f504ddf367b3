"""Methods are policies: each cycle, they decide which drafts the target verifies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.costs import PassCosts
from hvd.base.errors import HVDError
from hvd.base.tree import Tree
from hvd.bundle.predictor import Predictor
from hvd.cache.suffix_cache import Lookup
from hvd.drafters.interface import Drafting
from hvd.requests.request import Request

Method = Literal["greedy", "drafter", "suffix", "frequency_hybrid", "hvd", "hvd_tree", "sv"]
METHODS: tuple[Method, ...] = get_args(Method)
DrafterName = Literal["fallback", "allocator", "verifier"]

PAPER_THRESHOLD = 6.0
DEFAULT_FREQUENCY_THRESHOLD = 1.0


@dataclass(frozen=True)
class Policy:
    """The cache's draft is verified when its payoff reaches the threshold, else the drafter's."""

    payoff: Callable[[Lookup], float] | None = None  # None: the cache offers no draft of its own
    threshold: float = 0.0
    drafter: DrafterName | None = None
    cuts_batches: bool = False  # to one budget; the allocator and the verifier cut their own

    @property
    def uses_cache(self) -> bool:
        return self.drafter == "allocator" or self.payoff is not None

    def allocate(
        self,
        requests: Mapping[int, Request],
        drafting: Drafting | None,
        costs: Callable[[], PassCosts],
    ) -> dict[int, Tree]:
        trees = {
            row: self.from_cache(request.tokens[-1], request.lookup, request.room)
            for row, request in requests.items()
        }
        if drafting and (rest := {row: requests[row] for row in trees if len(trees[row]) == 1}):
            trees |= drafting.propose(rest)
        if self.cuts_batches and len(trees) > 1:
            return fit_budget(trees, {row: len(requests[row].tokens) for row in trees}, costs())
        return trees

    def from_cache(self, root: int, lookup: Lookup | None, room: int) -> Tree:
        if self.payoff and lookup and (draft := lookup.draft[:room]):
            payoff = self.payoff(lookup)
            if payoff >= self.threshold:
                step = 1 - 1 / (1 + max(0.0, payoff))  # a run at this rate has that mean length
                return Tree.chain(root, draft, "cache", [step] * len(draft))
        return Tree.chain(root)


def make_policy(method: str, predictor: Predictor | None, threshold: float | None = None) -> Policy:
    if method not in METHODS:
        raise HVDError(f"Unknown method {method!r}; use one of {', '.join(METHODS)}.")
    if threshold is not None and method not in ("hvd", "frequency_hybrid"):
        raise HVDError(f"The method {method} has no threshold; use hvd or frequency_hybrid.")
    if method in ("hvd", "hvd_tree", "sv"):
        return _learned_policy(method, predictor, threshold)
    if method == "frequency_hybrid":
        tuned = DEFAULT_FREQUENCY_THRESHOLD
        if predictor:
            tuned = predictor.bundle.manifest.frequency_threshold
        return Policy(_suffix_score, tuned if threshold is None else threshold, "fallback", True)
    if method == "suffix":
        return Policy(_suffix_score, cuts_batches=True)
    return Policy(drafter="fallback", cuts_batches=True) if method == "drafter" else Policy()


def _learned_policy(method: str, predictor: Predictor | None, threshold: float | None) -> Policy:
    if predictor is None:
        raise HVDError(
            f"The method {method} needs a predictor; pass predictor=Predictor.load(DIR)."
        )
    if method not in predictor.methods:
        problem = {
            "hvd_tree": "is older than hvd_tree; run hvd-train again",
            "sv": "has no table for sv; run hvd-train with export.sv",
        }[method]
        raise HVDError(f"The bundle {predictor.bundle.folder} {problem}, or use the method hvd.")
    if method == "hvd":
        threshold = predictor.threshold if threshold is None else threshold
        return Policy(predictor.payoff, threshold, "fallback", True)
    return Policy(drafter="allocator" if method == "hvd_tree" else "verifier")


def _suffix_score(lookup: Lookup) -> float:
    return lookup.score
