"""Grows one tree from all candidates, likeliest node first, for as long as that pays."""

import math
from typing import NamedTuple, Self

import numpy as np

from hvd.allocation.calibrator import SIGNAL, log_odds
from hvd.base.constants import LARGEST_TREE
from hvd.base.jit import Record, kernel
from hvd.base.tree import DRAFT_SOURCES
from hvd.bundle.mlp import Network, run_network
from hvd.cache.automaton import NONE, Ints
from hvd.cache.candidates import (
    CANDIDATE_FEATURES,
    MOST_CANDIDATES,
    CacheView,
    find_candidates,
    is_cached,
)
from hvd.cache.cursor import MATCH_CURSOR, suppose
from hvd.cache.features import Floats

# A token that several sources offer counts for the first of them.
_CACHE, _DRAFTER, _RECYCLING = map(DRAFT_SOURCES.index, ("cache", "drafter", "recycling"))
_MOST_GUIDED = MOST_CANDIDATES // 2

NODE = np.dtype(
    [
        ("token", np.int64),
        ("parent", np.int64),
        ("depth", np.int64),
        ("chance", np.float64),  # that the target accepts it and all its ancestors
        ("source", np.int64),
        ("guide", np.int64),  # the same node in the drafter's tree
        ("signals", np.float64, len(SIGNAL)),
    ],
    align=True,
)
# A node of a model drafter's tree, with its probability given its parent.
GUIDE = np.dtype([("token", np.int64), ("parent", np.int64), ("step", np.float64)], align=True)


class Growth(NamedTuple):
    costs: Floats  # of a cycle, by its draft tokens
    max_depth: int
    branches: bool
    guide: Record
    weights: np.ndarray  # the calibrator's


class Workspace(NamedTuple):
    nodes: Record
    cursors: Record  # one for each node
    waiting: Record  # the nodes' children that are not in the tree yet
    tokens: Ints
    features: Floats

    @classmethod
    def empty(cls) -> Self:
        return cls(
            np.zeros(LARGEST_TREE, NODE),
            np.zeros(LARGEST_TREE, MATCH_CURSOR),
            np.zeros(LARGEST_TREE * MOST_CANDIDATES, NODE),
            np.zeros(MOST_CANDIDATES, np.int32),
            np.zeros((MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32),
        )


@kernel
def _offer_guided(work: Workspace, first: int, parent: int, guide: Record) -> int:
    """The drafter's children of a node come first among its candidates."""
    count, place = 0, work.nodes[parent].guide
    for index in range(1, len(guide)):
        if guide[index].parent == place and count < _MOST_GUIDED:
            work.tokens[count], work.waiting[first + count].guide = guide[index].token, index
            count += 1
    return count


@kernel
def _calibrated(signals: np.ndarray, weights: np.ndarray) -> float:
    odds = 0.0
    for signal in range(len(weights)):
        odds += weights[signal] * signals[signal]
    return 1 / (1 + math.exp(-odds))


@kernel
def _blended(child: Record, odds: float, rival: float, growth: Growth) -> float:
    signals = child.signals
    signals[SIGNAL.guided_bias], signals[SIGNAL.guided_odds] = 1, odds
    if child.guide == NONE:
        signals[SIGNAL.rival] = rival
    else:
        signals[SIGNAL.drafted] = 1
        signals[SIGNAL.drafted_odds] = log_odds(growth.guide[child.guide].step)
    return _calibrated(signals, growth.weights)


@kernel
def _rate_children(
    work: Workspace, children: Record, guided: int, parent: int, network: Network, growth: Growth
) -> None:
    total = rival = 0.0
    for number in range(guided):
        rival += growth.guide[children[number].guide].step
    for number in range(len(children)):
        child, features = children[number], work.features[number]
        child.token, child.parent = work.tokens[number], parent
        child.depth = work.nodes[parent].depth + 1
        if number >= guided:
            child.guide = NONE
        child.source = (
            _CACHE if is_cached(features) else _DRAFTER if number < guided else _RECYCLING
        )
        for signal in range(len(child.signals)):
            child.signals[signal] = 0
        odds = run_network(network, features)
        child.chance = _blended(child, odds, rival, growth) if guided else 1 / (1 + math.exp(-odds))
        total += child.chance
    for number in range(len(children)):
        child = children[number]
        step = child.chance / max(1.0, total)  # the target accepts one child at most
        if not guided:
            child.signals[SIGNAL.bias], child.signals[SIGNAL.odds] = 1, log_odds(step)
            step = _calibrated(child.signals, growth.weights)
        child.chance = work.nodes[parent].chance * step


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
    cursors[0] = view.states[0].cursor
    root = nodes[0]
    root.token, root.parent, root.depth, root.chance = cursors[0].token, NONE, 0, 1.0
    root.guide = 0
    size = best_size = 1
    expected, best_rate, queued = 1.0, 1.0 / costs[0], 0
    while size < len(costs):
        newest, depth = size - 1, nodes[size - 1].depth
        if depth < growth.max_depth:
            guided = _offer_guided(work, queued, newest, growth.guide)
            count = find_candidates(
                cursors[newest], depth, view, work.tokens, work.features, guided
            )
            _rate_children(work, waiting[queued : queued + count], guided, newest, network, growth)
            queued += count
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
        suppose(cursors[size], view.request, view.shared, nodes[size].token, view.index_depth)
        expected += nodes[size].chance
        if expected > best_rate * costs[size]:
            best_size, best_rate = size + 1, expected / costs[size]
        size += 1
    return best_size
