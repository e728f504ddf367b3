"""The named methods, each as a policy."""

from dataclasses import replace

from hvd.allocation.paper_rule import PaperRule
from hvd.allocation.policy import Policy
from hvd.allocation.tree_allocator import TreeAllocator
from hvd.base.errors import HVDError
from hvd.base.settings import METHODS
from hvd.bundle.predictor import Predictor
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.suffix_cache import Lookup

DEFAULT_FREQUENCY_THRESHOLD = 1.0
_MISSING = {
    "hvd_tree": "is older than hvd_tree; run hvd-train again",
    "sv": "has no table for sv; run hvd-train with export.sv",
}


def make_policy(method: str, predictor: Predictor | None, threshold: float | None = None) -> Policy:
    if method not in METHODS:
        raise HVDError(f"Unknown method {method!r}; use one of {', '.join(METHODS)}.")
    if threshold is not None and method not in ("hvd", "frequency_hybrid"):
        raise HVDError(f"The method {method} has no threshold; use hvd or frequency_hybrid.")
    if method in ("hvd", "hvd_tree", "sv"):
        return _learned_policy(method, predictor, threshold)
    if threshold is None:
        manifest = predictor.bundle.manifest if predictor else None
        threshold = manifest.frequency_threshold if manifest else DEFAULT_FREQUENCY_THRESHOLD
    return {
        "greedy": Policy(),
        "drafter": PaperRule(drafter="fallback"),
        "suffix": PaperRule(_suffix_score),
        "frequency_hybrid": PaperRule(_suffix_score, threshold, drafter="fallback"),
    }[method]


def served_policy(method: str, predictor: Predictor | None, has_head: bool) -> Policy:
    """Without a head there is nothing to switch to, and the budget alone cuts the cache's draft."""
    threshold = 0.0 if method == "hvd" and not has_head else None
    return replace(make_policy(method, predictor, threshold), cuts="always")


def _learned_policy(method: str, predictor: Predictor | None, threshold: float | None) -> Policy:
    if predictor is None:
        raise HVDError(
            f"The method {method} needs a predictor; pass predictor=Predictor.load(DIR)."
        )
    if method not in predictor.methods:
        folder = predictor.bundle.folder
        raise HVDError(f"The bundle {folder} {_MISSING[method]}, or use the method hvd.")
    if method == "sv":
        return PaperRule(drafter="companion", cuts="always")
    if method == "hvd_tree" and (network := predictor.acceptance):
        retrieves = network.has_seen(CANDIDATE_FEATURES.index("neighbours"))
        return TreeAllocator(
            network, predictor.token_classes, drafter="model", cuts="always", reads_states=retrieves
        )
    threshold = predictor.threshold if threshold is None else threshold
    return PaperRule(predictor.payoff, threshold, predictor.payoff_reads_text, drafter="fallback")


def _suffix_score(lookup: Lookup) -> float:
    return lookup.score
