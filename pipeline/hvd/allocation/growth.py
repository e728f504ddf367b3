"""Grows one tree from all candidates, likeliest node first, for as long as that pays."""

import math

import numpy as np

from hvd.allocation.calibrator import SIGNAL, calibrated, log_odds
from hvd.allocation.slots import nodes_of, weights_of
from hvd.base.constants import LARGEST_TREE
from hvd.base.jit import Record, kernel
from hvd.base.tree import DRAFT_SOURCES
from hvd.bundle.mlp import Network, run_network
from hvd.cache.automaton import NONE
from hvd.cache.candidates import (
    CANDIDATE,
    FEATURE_ROW,
    POSITION,
    SCRATCH,
    find_candidates,
    is_cached,
    is_retrieved,
    start_draft,
    take_candidate,
)
from hvd.cache.features import Floats
from hvd.cache.offering import MOST_CANDIDATES
from hvd.native.arrays import ArrayTable, aligned_zeros, matrix_in, vector_in

# A token that several sources offer counts for the first of them.
# Retrieval comes after the drafter, and counts as the cache.
_CACHE, _DRAFTER, _RECYCLING, _TEXT = map(
    DRAFT_SOURCES.index, ("cache", "drafter", "recycling", "text")
)
_LEAST_SEARCHED = 0.03  # below this chance, retrieval takes more time than it saves
_USUAL_STEP = 0.5  # a best child's chance, given its parent, unless the parent's own was higher

_CHILD = np.dtype(
    [("chance", np.float64), ("source", np.int64), ("signals", np.float64, len(SIGNAL))], align=True
)
_BRANCH = np.dtype(
    [
        ("count", np.int64),  # of a node's candidates, or NONE until it is expanded
        ("best", np.int64),  # of those that are not in the tree yet
        ("chance", np.float64),  # of that one, or a guess at it
        ("taken", np.int64),  # the node's own place among its parent's candidates
        ("depth", np.int64),
    ],
    align=True,
)
_POSITIONS, _BRANCHES, _FOUND, _CHILDREN, _FEATURES, _ODDS, _SCRATCH, _OF_NETWORK = range(8)


def new_workspace(network: Network) -> ArrayTable:
    """For one thread."""
    return ArrayTable(
        np.zeros(LARGEST_TREE, POSITION),
        np.zeros(LARGEST_TREE, _BRANCH),
        np.zeros((LARGEST_TREE, MOST_CANDIDATES), CANDIDATE),
        np.zeros((LARGEST_TREE, MOST_CANDIDATES), _CHILD),
        aligned_zeros((MOST_CANDIDATES, FEATURE_ROW)),
        aligned_zeros(MOST_CANDIDATES),
        aligned_zeros(1, SCRATCH),
        network.new_scratch(),
    )


@kernel
def _blended(signals: Floats, odds: float, rival: float, step: float, weights: Floats) -> float:
    """`step` is the drafter's probability for the token, or NONE if it does not offer it."""
    signals[SIGNAL.guided_bias], signals[SIGNAL.guided_odds] = 1, odds
    if step == NONE:
        signals[SIGNAL.rival] = rival
    else:
        signals[SIGNAL.drafted] = 1
        signals[SIGNAL.drafted_odds] = log_odds(step)
    return calibrated(signals, weights)


@kernel
def _source(features: Floats, found: Record) -> int:
    if is_cached(features) and not found.is_own:
        return _CACHE
    if found.offer != NONE:
        return _DRAFTER
    return _TEXT if found.is_own else _CACHE if is_retrieved(features) else _RECYCLING


@kernel
def _rate_children(
    children: Record, found: Record, work: int, offers: Record, weights: Floats, chance: float
) -> None:
    """From the network's odds. `chance` is their parent's."""
    features = matrix_in(work, _FEATURES, np.float32, FEATURE_ROW)
    odds, total, rival = vector_in(work, _ODDS, np.float32), 0.0, 0.0
    guided = len(children) > 0 and found[0].offer != NONE
    for number in range(len(children)):  # the drafter's come first, so `rival` is whole in time
        child, offer = children[number], found[number].offer
        child.source = _source(features[number], found[number])
        step = NONE if offer == NONE else offers[offer].step
        rival += max(0.0, step)
        for signal in range(len(child.signals)):
            child.signals[signal] = 0
        if guided:
            child.chance = _blended(child.signals, odds[number], rival, step, weights)
        else:
            child.chance = 1 / (1 + math.exp(-odds[number]))
        total += child.chance
    for number in range(len(children)):
        child = children[number]
        step = child.chance / max(1.0, total)  # the target accepts one child at most
        if not guided:
            child.signals[SIGNAL.bias], child.signals[SIGNAL.odds] = 1, log_odds(step)
            step = calibrated(child.signals, weights)
        child.chance = chance * step


@kernel
def _find_best(branch: Record, children: Record) -> None:
    branch.chance = 0.0
    for number in range(branch.count):
        if children[number].chance > branch.chance:
            branch.best, branch.chance = number, children[number].chance


@kernel
def _least_chance(expected: float, size: int, costs: Floats, rate: float) -> float:
    """That new nodes must have, for any larger tree to beat `rate`."""
    least = math.inf
    for larger in range(size, len(costs)):
        least = min(least, (rate * costs[larger] - expected) / (larger - size + 1))
    return max(least, 0.0)


@kernel
def _expand(
    slot: Record, number: int, least: float, offers: Record, network: int, work: int
) -> None:
    """Finds and rates the candidates after a node."""
    node, branch = nodes_of(slot)[number], vector_in(work, _BRANCHES, _BRANCH)[number]
    positions, scratch = (
        vector_in(work, _POSITIONS, POSITION),
        vector_in(work, _SCRATCH, SCRATCH)[0],
    )
    found = matrix_in(work, _FOUND, CANDIDATE, MOST_CANDIDATES)
    features = matrix_in(work, _FEATURES, np.float32, FEATURE_ROW)
    position, sources = positions[number], slot.sources
    if number:
        candidate = found[node.parent, branch.taken]
        take_candidate(positions[node.parent], position, sources, candidate, scratch)
    if node.chance < _LEAST_SEARCHED:
        position.cursor.entry = NONE
    wanted = least / node.chance, bool(slot.branches)
    count = find_candidates(position, sources, offers, wanted, found[number], features, scratch)
    odds = vector_in(work, _ODDS, np.float32)
    run_network(network, features, count, vector_in(work, _OF_NETWORK, np.float32), odds)
    children = matrix_in(work, _CHILDREN, _CHILD, MOST_CANDIDATES)[number][:count]
    _rate_children(children, found[number], work, offers, weights_of(slot), node.chance)
    branch.count = count
    _find_best(branch, children)


@kernel
def _add_node(slot: Record, parent: int, max_depth: int, work: int) -> None:
    """From its parent's best candidate."""
    branches, node = vector_in(work, _BRANCHES, _BRANCH), nodes_of(slot)[slot.size]
    children, taken = (
        matrix_in(work, _CHILDREN, _CHILD, MOST_CANDIDATES)[parent],
        branches[parent].best,
    )
    child, branch = children[taken], branches[slot.size]
    node.token, node.parent = (
        matrix_in(work, _FOUND, CANDIDATE, MOST_CANDIDATES)[parent, taken].token,
        parent,
    )
    node.chance, node.source, child.chance = child.chance, child.source, 0.0
    for signal in range(len(child.signals)):
        node.signals[signal] = child.signals[signal]
    _find_best(branches[parent], children)
    branch.count, branch.taken, branch.depth = NONE, taken, branches[parent].depth + 1
    guess = max(_USUAL_STEP, node.chance / nodes_of(slot)[parent].chance) if slot.branches else 1.0
    branch.chance = node.chance * guess * (branch.depth < max_depth)
    slot.size += 1


@kernel
def _sort(nodes: Record) -> None:
    """Likeliest first. The last one is spare."""
    spare = len(nodes) - 1
    for number in range(2, spare):
        place, nodes[spare] = number, nodes[number]
        while nodes[place - 1].chance < nodes[spare].chance:
            nodes[place], place = nodes[place - 1], place - 1
        nodes[place] = nodes[spare]
        for other in range(place + 1, spare if place < number else 0):
            parent = nodes[other].parent
            nodes[other].parent = place if parent == number else parent + (place <= parent < number)


@kernel
def grow(
    slot: Record, offers: Record, costs: Floats, max_depth: int, network: int, work: int
) -> None:
    """Leaves the slot with the draft that gives most tokens for its cost.

    `costs` are a cycle's, by its draft tokens. `offers` are a model drafter's, if it was asked.
    A node is expanded only once a guess at its best child is the best that is left.
    """
    nodes, branches = nodes_of(slot), vector_in(work, _BRANCHES, _BRANCH)
    positions = vector_in(work, _POSITIONS, POSITION)
    start_draft(positions, slot.sources)
    nodes[0].token, nodes[0].parent, nodes[0].chance = positions[0].cursor.token, NONE, 1.0
    branches[0].count, branches[0].depth, branches[0].chance = NONE, 0, max_depth > 0
    slot.size = slot.has_signals = 1
    expected, best_rate = 1.0, 1.0 / costs[0]
    while slot.size < len(costs):
        least, best = _least_chance(expected, slot.size, costs, best_rate), slot.size - 1
        for other in range(slot.size - 2 if slot.branches else -1, -1, -1):
            if branches[other].chance >= branches[best].chance:
                best = other
        if not branches[best].chance > least:
            break
        if branches[best].count == NONE:
            _expand(slot, best, least, offers, network, work)
        else:
            expected += branches[best].chance
            best_rate = max(best_rate, expected / costs[slot.size])
            _add_node(slot, best, max_depth, work)
    _sort(nodes[: slot.size + 1])
    expected, best_rate = 0.0, 0.0
    for size in range(slot.size):
        expected += nodes[size].chance
        if expected > best_rate * costs[size]:
            slot.size, best_rate = size + 1, expected / costs[size]
