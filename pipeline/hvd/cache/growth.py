"""Grows one tree from all candidates, likeliest node first, for as long as that pays."""

import math
from typing import NamedTuple, Self

import numpy as np

from hvd.cache.automaton import NONE, Automaton, Ints
from hvd.cache.candidates import CANDIDATE_FEATURES, MOST_CANDIDATES, Memory, find_candidates
from hvd.cache.drafting import Record
from hvd.cache.features import Floats
from hvd.cache.jit import kernel
from hvd.cache.mlp import Network, run_network
from hvd.cache.trail import TRAIL, suppose

LARGEST_TREE = 64  # with the root

NODE = np.dtype(
    [
        ("token", np.int64),
        ("parent", np.int64),
        ("depth", np.int64),
        ("chance", np.float64),  # that the target accepts it and all its ancestors
    ],
    align=True,
)


class Workspace(NamedTuple):
    nodes: Record
    trails: Record  # one for each node
    waiting: Record  # the nodes' children that are not in the tree yet
    tokens: Ints
    features: Floats

    @classmethod
    def empty(cls) -> Self:
        return cls(
            np.zeros(LARGEST_TREE, NODE),
            np.zeros(LARGEST_TREE, TRAIL),
            np.zeros(LARGEST_TREE * MOST_CANDIDATES, NODE),
            np.zeros(MOST_CANDIDATES, np.int32),
            np.zeros((MOST_CANDIDATES, len(CANDIDATE_FEATURES)), np.float32),
        )


@kernel
def _queue_children(work: Workspace, first: int, count: int, parent: int, network: Network) -> None:
    total = 0.0
    for number in range(count):
        child = work.waiting[first + number]
        child.token, child.parent = work.tokens[number], parent
        child.depth = work.nodes[parent].depth + 1
        child.chance = 1 / (1 + math.exp(-run_network(network, work.features[number])))
        total += child.chance
    for number in range(count):  # the target accepts one child at most
        work.waiting[first + number].chance *= work.nodes[parent].chance / max(1.0, total)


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
    memory: Memory,
    network: Network,
    costs: Floats,
    max_depth: int,
    branches: bool,
    work: Workspace,
) -> int:
    """Returns how many of `work.nodes` give the most tokens for their cost.

    `costs[k]` is that of a pass with k draft tokens.
    """
    nodes, trails, waiting = work.nodes, work.trails, work.waiting
    trails[0] = states[0].trail
    root = nodes[0]
    root.token, root.parent, root.depth, root.chance = trails[0].token, NONE, 0, 1.0
    size = best_size = 1
    expected, best_rate, queued = 1.0, 1.0 / costs[0], 0
    while size < len(costs):
        newest, generated = size - 1, states[0].generated
        depth = nodes[newest].depth
        if depth < max_depth:
            count = find_candidates(
                trails[newest],
                depth,
                generated,
                request,
                shared,
                memory,
                work.tokens,
                work.features,
            )
            _queue_children(work, queued, count, newest, network)
            queued += count
        best = 0
        for index in range(queued):
            if waiting[index].chance > waiting[best].chance:
                best = index
        if not queued or not _could_pay(expected, waiting[best].chance, size, costs, best_rate):
            break
        nodes[size] = waiting[best]
        waiting[best] = waiting[queued - 1]
        queued = queued - 1 if branches else 0
        trails[size] = trails[nodes[size].parent]
        suppose(trails[size], request, shared, nodes[size].token, index_depth)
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
    memory: Memory,
    path: Ints,
    work: Workspace,
    features: Floats,
    accepted: np.ndarray,
) -> tuple[int, int]:
    """The candidates that `grow` would weigh along the true `path`, as far as they hold it.

    Returns how many rows were written, and how many tokens of the path they cover.
    """
    work.trails[0] = states[0].trail
    trail, rows = work.trails[0], 0
    for depth in range(len(path)):
        count = find_candidates(
            trail, depth, states[0].generated, request, shared, memory, work.tokens, features[rows:]
        )
        found = False
        for number in range(count):
            accepted[rows + number] = work.tokens[number] == path[depth]
            found |= work.tokens[number] == path[depth]
        rows += count
        if not found:
            return rows, depth + 1
        suppose(trail, request, shared, path[depth], index_depth)
    return rows, len(path)
