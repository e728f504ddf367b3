"""Grows one tree from all candidates, likeliest node first, for as long as that pays."""

import math
from typing import NamedTuple, Self

import numpy as np

from hvd.allocation.calibrator import SIGNAL, log_odds
from hvd.base.constants import LARGEST_TREE
from hvd.base.jit import Record, kernel
from hvd.base.tree import DRAFT_SOURCES
from hvd.bundle.mlp import Network, run_network
from hvd.cache.automaton import NONE
from hvd.cache.candidates import (
    CANDIDATE,
    CANDIDATE_FEATURES,
    MOST_CANDIDATES,
    CacheView,
    find_candidates,
    is_cached,
    start_draft,
    take_candidate,
)
from hvd.cache.cursor import MATCH_CURSOR
from hvd.cache.features import Floats

# A token that several sources offer counts for the first of them.
# Retrieval comes after the drafter, and counts as the cache.
_CACHE, _DRAFTER, _RECYCLING = map(DRAFT_SOURCES.index, ("cache", "drafter", "recycling"))
_LEAST_SEARCHED = 0.03  # below this chance, retrieval takes more time than it saves
_RETRIEVED = CANDIDATE_FEATURES.index("retrieved_count")

NODE = np.dtype(
    [
        ("token", np.int64),
        ("candidate", np.int64),  # its place in `Workspace.found`
        ("parent", np.int64),
        ("depth", np.int64),
        ("chance", np.float64),  # that the target accepts it and all its ancestors
        ("source", np.int64),
        ("signals", np.float64, len(SIGNAL)),
    ],
    align=True,
)


class Growth(NamedTuple):
    costs: Floats  # of a cycle, by its draft tokens
    max_depth: int
    branches: bool
    weights: np.ndarray  # the calibrator's


class Workspace(NamedTuple):
    nodes: Record
    cursors: Record  # one for each node
    waiting: Record  # the nodes' children that are not in the tree yet
    found: Record  # the candidates of all nodes
    features: Floats

    @classmethod
    def empty(cls) -> Self:
        return cls(
            np.zeros(LARGEST_TREE, NODE),
            np.zeros(LARGEST_TREE, MATCH_CURSOR),
            np.zeros(LARGEST_TREE * MOST_CANDIDATES, NODE),
            np.zeros(LARGEST_TREE * MOST_CANDIDATES, CANDIDATE),
            np.zeros((MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32),
        )


@kernel
def _calibrated(signals: np.ndarray, weights: np.ndarray) -> float:
    odds = 0.0
    for signal in range(len(weights)):
        odds += weights[signal] * signals[signal]
    return 1 / (1 + math.exp(-odds))


@kernel
def _blended(signals: Floats, odds: float, rival: float, step: float, weights: Floats) -> float:
    """`step` is the drafter's probability for the token, or NONE if it does not offer it."""
    signals[SIGNAL.guided_bias], signals[SIGNAL.guided_odds] = 1, odds
    if step == NONE:
        signals[SIGNAL.rival] = rival
    else:
        signals[SIGNAL.drafted] = 1
        signals[SIGNAL.drafted_odds] = log_odds(step)
    return _calibrated(signals, weights)


@kernel
def _source(features: Floats, offer: int) -> int:
    if is_cached(features):
        return _CACHE
    return _DRAFTER if offer != NONE else _CACHE if features[_RETRIEVED] else _RECYCLING


@kernel
def _rate_children(
    work: Workspace, children: Record, offers: Record, network: Network, growth: Growth
) -> None:
    total = rival = 0.0
    guided = len(children) > 0 and work.found[children[0].candidate].offer != NONE
    for number in range(len(children)):  # the drafter's come first, so `rival` is whole in time
        child, features = children[number], work.features[number]
        found = work.found[child.candidate]
        child.token, child.source = found.token, _source(features, found.offer)
        step = NONE if found.offer == NONE else offers[found.offer].step
        rival += max(0.0, step)
        for signal in range(len(child.signals)):
            child.signals[signal] = 0
        odds = run_network(network, features)
        if guided:
            child.chance = _blended(child.signals, odds, rival, step, growth.weights)
        else:
            child.chance = 1 / (1 + math.exp(-odds))
        total += child.chance
    for number in range(len(children)):
        child = children[number]
        step = child.chance / max(1.0, total)  # the target accepts one child at most
        if not guided:
            child.signals[SIGNAL.bias], child.signals[SIGNAL.odds] = 1, log_odds(step)
            step = _calibrated(child.signals, growth.weights)
        child.chance = work.nodes[child.parent].chance * step


@kernel
def _could_pay(expected: float, chance: float, size: int, costs: Floats, rate: float) -> bool:
    """Whether any larger tree would beat `rate`, were all its new nodes as likely as `chance`."""
    for larger in range(size, len(costs)):
        expected += chance
        if expected > rate * costs[larger]:
            return True
    return False


@kernel
def grow(view: CacheView, network: Network, growth: Growth, work: Workspace) -> int:
    """Returns how many of `work.nodes` give the most tokens for their cost."""
    nodes, cursors, waiting, costs = work.nodes, work.cursors, work.waiting, growth.costs
    start_draft(cursors, view)
    root = nodes[0]
    root.token, root.parent, root.depth, root.chance = cursors[0].token, NONE, 0, 1.0
    size = best_size = 1
    expected, best_rate, queued, found = 1.0, 1.0 / costs[0], 0, 0
    while size < len(costs):
        newest, depth = size - 1, nodes[size - 1].depth
        if depth < growth.max_depth:
            if nodes[newest].chance < _LEAST_SEARCHED:
                cursors[newest].entry = NONE
            count = find_candidates(cursors[newest], depth, view, work.found[found:], work.features)
            for number in range(count):
                child = waiting[queued + number]
                child.candidate, child.parent, child.depth = found + number, newest, depth + 1
            _rate_children(work, waiting[queued : queued + count], view.offers, network, growth)
            queued, found = queued + count, found + count
        best = 0
        for index in range(queued):
            if waiting[index].chance > waiting[best].chance:
                best = index
        if not queued or not _could_pay(expected, waiting[best].chance, size, costs, best_rate):
            break
        nodes[size] = waiting[best]
        waiting[best] = waiting[queued - 1]
        queued = queued - 1 if growth.branches else 0
        cursors[size] = cursors[nodes[size].parent]
        take_candidate(cursors[size], view, work.found[nodes[size].candidate])
        expected += nodes[size].chance
        if expected > best_rate * costs[size]:
            best_size, best_rate = size + 1, expected / costs[size]
        size += 1
    return best_size
