"""Methods are policies: each cycle, they decide which draft the target verifies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from hvd.cache.suffix_cache import Lookup
from hvd.drafters.interface import Drafting
from hvd.errors import HVDError
from hvd.predictor import Predictor
from hvd.tree import Tree

Method = Literal["greedy", "drafter", "suffix", "frequency_hybrid", "hvd", "hvd_tree"]
METHODS: tuple[Method, ...] = get_args(Method)

PAPER_THRESHOLD = 6.0
DEFAULT_FREQUENCY_THRESHOLD = 1.0


@dataclass(frozen=True)
class Policy:
    """The cache's draft is verified when its payoff reaches the threshold, else the drafter's."""

    payoff: Callable[[Lookup], float] | None = None  # None: the cache is not used
    threshold: float = 0.0
    uses_drafter: bool = False
    merges_sources: bool = False  # the allocator stands in for the drafter

    @property
    def uses_cache(self) -> bool:
        return self.merges_sources or self.payoff is not None

    def allocate(
        self, lookup: Lookup | None, drafting: Drafting | None, tokens: Sequence[int], depth: int
    ) -> Tree:
        if depth > 0:
            draft = lookup.draft if lookup and self.payoff else None
            if lookup and draft and self.payoff and self.payoff(lookup) >= self.threshold:
                return Tree.chain(tokens[-1], draft[:depth], "cache")
            if drafting:
                return drafting.propose(tokens, depth)
        return Tree.chain(tokens[-1])


def make_policy(method: str, predictor: Predictor | None, threshold: float | None = None) -> Policy:
    if method not in METHODS:
        raise HVDError(f"Unknown method {method!r}; use one of {', '.join(METHODS)}.")
    if method in ("hvd", "hvd_tree") and predictor is None:
        raise HVDError(
            f"The method {method} needs a predictor; pass predictor=Predictor.load(DIR)."
        )
    if method == "hvd" and predictor:
        tuned = predictor.threshold
        return Policy(predictor.payoff, tuned if threshold is None else threshold, True)
    if method == "frequency_hybrid":
        tuned = DEFAULT_FREQUENCY_THRESHOLD
        if predictor:
            tuned = predictor.bundle.manifest.frequency_threshold
        return Policy(_suffix_score, tuned if threshold is None else threshold, True)
    if threshold is not None:
        raise HVDError(f"The method {method} has no threshold; use hvd or frequency_hybrid.")
    if method == "hvd_tree" and predictor:
        if method not in predictor.methods:
            raise HVDError(
                f"The bundle {predictor.bundle.folder} is older than hvd_tree; "
                "run hvd-train again, or use the method hvd."
            )
        return Policy(merges_sources=True)
    return Policy(_suffix_score if method == "suffix" else None, 0.0, method == "drafter")


def _suffix_score(lookup: Lookup) -> float:
    return lookup.score
