"""Shares one pass among requests: the likeliest tokens join it for as long as that pays."""

from collections.abc import Mapping

import numpy as np

from hvd.allocation.costs import PassCosts
from hvd.base.tree import Tree


def nodes_that_pay(
    chances: np.ndarray, rows: np.ndarray, lengths: np.ndarray, costs: PassCosts, spent: float = 0.0
) -> np.ndarray:
    """Their places in `chances`. `rows` names each node's request; `lengths` goes by request."""
    order = np.argsort(-chances, kind="stable")  # so a parent comes before a child that ties
    pairs = np.cumsum(np.append(0, lengths[rows[order]]))
    expected = len(lengths) + np.cumsum(np.append(0, chances[order]))
    cost = costs.of_pass(len(lengths) + np.arange(len(expected)), lengths.sum(), pairs)
    return order[: (expected / (spent + cost)).argmax()]


def fit_budget(
    trees: Mapping[int, Tree], lengths: Mapping[int, int], costs: PassCosts, spent: float = 0.0
) -> dict[int, Tree]:
    """Cuts trees that have chances. `spent` is what the cycle has cost before its pass."""
    nodes = [(row, node) for row, tree in trees.items() for node in range(1, len(tree))]
    chances = np.array([trees[row].chances[node] for row, node in nodes])
    numbers = np.repeat(np.arange(len(trees)), [len(tree) - 1 for tree in trees.values()])
    contexts = np.array([lengths[row] for row in trees])
    kept: dict[int, list[int]] = {row: [0] for row in trees}
    for index in np.sort(nodes_that_pay(chances, numbers, contexts, costs, spent)):
        row, node = nodes[index]
        kept[row].append(node)
    return {row: tree.only(kept[row]) for row, tree in trees.items()}
