"""Shares one pass among requests: the likeliest tokens join it for as long as that pays."""

from collections.abc import Mapping

import numpy as np

from hvd.allocation.costs import PassCosts
from hvd.base.tree import Tree


def fit_budget(
    trees: Mapping[int, Tree], lengths: Mapping[int, int], costs: PassCosts, spent: float = 0.0
) -> dict[int, Tree]:
    """Cuts trees that have chances. `spent` is what the cycle has cost before its pass."""
    nodes = [(row, node) for row, tree in trees.items() for node in range(1, len(tree))]
    chances = np.array([trees[row].chances[node] for row, node in nodes])
    order = np.argsort(-chances, kind="stable")  # so a parent comes before a child that ties
    pairs = np.cumsum([0, *(lengths[nodes[index][0]] for index in order)])
    expected = len(trees) + np.cumsum([0, *chances[order]])
    cost = costs.of_pass(len(trees) + np.arange(len(expected)), sum(lengths.values()), pairs)
    kept: dict[int, list[int]] = {row: [0] for row in trees}
    for index in np.sort(order[: (expected / (spent + cost)).argmax()]):
        row, node = nodes[index]
        kept[row].append(node)
    return {row: tree.only(kept[row]) for row, tree in trees.items()}
