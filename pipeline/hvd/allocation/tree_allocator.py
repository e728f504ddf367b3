"""The method hvd_tree: fills each pass with the tokens that are likeliest to be accepted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hvd.allocation.batch_budget import nodes_that_pay
from hvd.allocation.batch_growth import BatchGrowth, Drafts
from hvd.allocation.context import DraftContext, LearnedState
from hvd.allocation.costs import PassCosts
from hvd.allocation.policy import Contexts, Policy, Propose
from hvd.base.tree import DRAFT_SOURCES, Tree
from hvd.bundle.mlp import Network
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.sources import CandidateSources
from hvd.cache.suffix_cache import Reading

_SOURCES = np.array(DRAFT_SOURCES, object)


@dataclass(frozen=True)
class TreeAllocator(Policy):
    network: Network
    token_classes: TokenClasses
    reads_predictions: bool = field(default=True, kw_only=True)
    _grow: BatchGrowth = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_grow", BatchGrowth(self.network))

    def reading(self, learned: LearnedState) -> Reading:
        return Reading(drafts=False, text_model=learned.text_model)

    def begin(self, context: DraftContext) -> None:
        assert context.lookup
        table, classes = context.learned.successors, self.token_classes
        context.draw_on(CandidateSources(context.lookup, table, classes, context.retrieval))

    def plan(
        self, contexts: Contexts, propose: Propose | None, costs: Callable[[], PassCosts]
    ) -> dict[int, Tree]:
        """Each tree grows as if all others were its size. Then they share the budget."""
        each = contexts.values()
        requests = [(it.slot.address, it.room, it.most_nodes) for it in each]
        lengths = np.array([it.length for it in each])
        by_size = costs().at(lengths, len(contexts))
        drafts = self._grow(requests, by_size)
        if propose:
            drafts = self._with_drafter(contexts, propose, requests, by_size, drafts)
        sizes, nodes = drafts
        if len(contexts) > 1:
            rows, places = np.nonzero(nodes["chance"][:, 1:])
            kept = nodes_that_pay(nodes["chance"][rows, places + 1], rows, lengths, costs())
            sizes = 1 + np.bincount(rows[kept], minlength=len(sizes))
        return dict(zip(contexts, _as_trees(sizes.tolist(), nodes), strict=True))

    def _with_drafter(
        self,
        contexts: Contexts,
        propose: Propose,
        requests: Sequence[tuple[int, int, int]],
        by_size: Floats,
        alone: Drafts,
    ) -> Drafts:
        """Where a model drafter is likely to pay, its offers join the candidates."""
        sizes, nodes = alone.sizes.copy(), alone.nodes.copy()
        numbers = {row: number for number, row in enumerate(contexts)}
        expected = dict(zip(contexts, nodes["chance"].sum(1).tolist(), strict=True))
        budgets = {row: context.learned.drafter_budget for row, context in contexts.items()}
        asking = [
            row for row in numbers if contexts[row].room and budgets[row].affords(expected[row])
        ]
        guides, spent = propose(asking) if asking else ({}, 0.0)
        if asked := [numbers[row] for row in guides]:
            offers = [np.ascontiguousarray(guide.offers) for guide in guides.values()]
            guided = self._grow([requests[it] for it in asked], by_size[asked] + spent, offers)
            for row, size, own in zip(guides, *guided, strict=True):
                cost = by_size[numbers[row]]
                per_token = cost[sizes[numbers[row]] - 1] / expected[row]
                saved = own["chance"].sum() * per_token - cost[size - 1] - spent
                budgets[row].book(expected[row], float(saved / cost[0]))
            sizes[asked], nodes[asked] = guided
        return Drafts(sizes, nodes)


def _as_trees(sizes: list[int], nodes: np.ndarray) -> list[Tree]:
    nodes = nodes[:, : max(sizes)]
    columns = nodes["token"], nodes["parent"], nodes["chance"], _SOURCES[nodes["source"]]
    rows = zip(sizes, *(column.tolist() for column in columns), strict=True)
    return [
        Tree(tokens[:n], parents[:n], "merged" if n > 1 else "none", chances[:n], sources[:n])
        for n, tokens, parents, chances, sources in rows
    ]
