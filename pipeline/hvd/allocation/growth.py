"""Grows one tree from all candidates, likeliest node first, for as long as that pays."""

import math
from typing import NamedTuple, Self

import numpy as np

from hvd.base.jit import Record, kernel
from hvd.bundle.mlp import Network, run_network
from hvd.cache.automaton import NONE, Automaton, Ints
from hvd.cache.candidates import (
    CANDIDATE_FEATURES,
    MOST_CANDIDATES,
    Tables,
    find_candidates,
    is_cached,
)
from hvd.cache.cursor import MATCH_CURSOR, suppose
from hvd.cache.features import Floats

LARGEST_TREE = 64  # with the root

# What is known of a candidate where a model drafter has an opinion. Odds are logarithmic.
SIGNALS = ("bias", "odds", "drafted", "drafted_odds", "rival")
_SIGNAL_COUNT = len(SIGNALS)
_MOST_GUIDED = MOST_CANDIDATES // 2
_SUREST = 0.999
NO_CORRECTION = np.array([1.0, 0.0])  # of a token's odds: a slope and a shift

NODE = np.dtype(
    [
        ("token", np.int64),
        ("parent", np.int64),
        ("depth", np.int64),
        ("chance", np.float64),  # that the target accepts it and all its ancestors
        ("step", np.float64),  # that it is accepted once its parent is, before any correction
        ("is_cached", np.int64),
        ("guide", np.int64),  # the same node in the drafter's tree
        ("signals", np.float64, _SIGNAL_COUNT),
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
    trust: np.ndarray  # a weight for each signal
    correction: np.ndarray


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
def log_odds(chance: float) -> float:
    chance = min(max(chance, 1 - _SUREST), _SUREST)
    return math.log(chance / (1 - chance))


@kernel
def corrected(chance: float, correction: np.ndarray) -> float:
    if correction[0] == 1 and correction[1] == 0:
        return chance
    return 1 / (1 + math.exp(-correction[0] * log_odds(chance) - correction[1]))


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
def _guided_odds(child: Record, odds: float, rival: float, growth: Growth) -> float:
    signals = child.signals
    signals[0], signals[1], signals[2], signals[3], signals[4] = 1, odds, 0, 0, rival
    if child.guide != NONE:
        signals[2], signals[3], signals[4] = 1, log_odds(growth.guide[child.guide].step), 0
    odds = 0.0
    for signal in range(_SIGNAL_COUNT):
        odds += growth.trust[signal] * signals[signal]
    return odds


@kernel
def _queue_children(
    work: Workspace,
    first: int,
    count: int,
    guided: int,
    parent: int,
    network: Network,
    growth: Growth,
) -> None:
    total = rival = 0.0
    for number in range(guided):
        rival += growth.guide[work.waiting[first + number].guide].step
    for number in range(count):
        child = work.waiting[first + number]
        child.token, child.parent = work.tokens[number], parent
        child.depth = work.nodes[parent].depth + 1
        child.is_cached, child.signals[0] = is_cached(work.features[number]), 0
        if number >= guided:
            child.guide = NONE
        odds = run_network(network, work.features[number])
        if guided:
            odds = _guided_odds(child, odds, rival, growth)
        child.step = 1 / (1 + math.exp(-odds))
        total += child.step
    for number in range(count):
        child = work.waiting[first + number]
        child.step /= max(1.0, total)  # the target accepts one child at most
        # Guided odds are learnt live already.
        step = child.step if guided else corrected(child.step, growth.correction)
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
def grow(
    states: Record,
    request: Automaton,
    shared: Automaton,
    index_depth: int,
    tables: Tables,
    network: Network,
    growth: Growth,
    work: Workspace,
) -> int:
    """Returns how many of `work.nodes` give the most tokens for their cost."""
    nodes, cursors, waiting, costs = work.nodes, work.cursors, work.waiting, growth.costs
    cursors[0] = states[0].cursor
    root = nodes[0]
    root.token, root.parent, root.depth, root.chance = cursors[0].token, NONE, 0, 1.0
    root.guide = 0
    size = best_size = 1
    expected, best_rate, queued = 1.0, 1.0 / costs[0], 0
    while size < len(costs):
        newest, generated = size - 1, states[0].generated
        depth = nodes[newest].depth
        if depth < growth.max_depth:
            guided = _offer_guided(work, queued, newest, growth.guide)
            count = find_candidates(
                cursors[newest],
                depth,
                generated,
                request,
                shared,
                tables,
                work.tokens,
                work.features,
                guided,
            )
            _queue_children(work, queued, count, guided, newest, network, growth)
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
        suppose(cursors[size], request, shared, nodes[size].token, index_depth)
        expected += nodes[size].chance
        if expected > best_rate * costs[size]:
            best_size, best_rate = size + 1, expected / costs[size]
        size += 1
    return best_size


@kernel
def describe_path(
    states: Record,
    request: Automaton,
    shared: Automaton,
    index_depth: int,
    tables: Tables,
    path: Ints,
    work: Workspace,
    features: Floats,
    accepted: np.ndarray,
) -> tuple[int, int]:
    """The candidates that `grow` would weigh along the true `path`, as far as they hold it.

    Returns how many rows were written, and how many tokens of the path they cover.
    """
    work.cursors[0] = states[0].cursor
    cursor, rows = work.cursors[0], 0
    for depth in range(len(path)):
        count = find_candidates(
            cursor,
            depth,
            states[0].generated,
            request,
            shared,
            tables,
            work.tokens,
            features[rows:],
            0,
        )
        found = False
        for number in range(count):
            accepted[rows + number] = work.tokens[number] == path[depth]
            found |= work.tokens[number] == path[depth]
        rows += count
        if not found:
            return rows, depth + 1
        suppose(cursor, request, shared, path[depth], index_depth)
    return rows, len(path)
