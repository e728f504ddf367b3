"""The method hvd_tree: fills each pass with the tokens that are likeliest to be accepted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.context import DraftContext
from hvd.allocation.costs import PassCosts
from hvd.allocation.growth import Growth, Workspace, grow
from hvd.allocation.policy import Contexts, Policy, Propose
from hvd.base.constants import LARGEST_TREE
from hvd.base.tree import DRAFT_SOURCES, Tree
from hvd.bundle.mlp import Network
from hvd.cache.features import Floats, TokenClasses
from hvd.cache.sources import NO_OFFERS, CandidateSources
from hvd.native.logits import Predictions


@dataclass(frozen=True)
class TreeAllocator(Policy):
    network: Network
    token_classes: TokenClasses
    work: Workspace = field(default_factory=Workspace.empty)
    reads_predictions: bool = field(default=True, kw_only=True)

    @property
    def uses_cache(self) -> bool:
        return True

    def plan(
        self, contexts: Contexts, propose: Propose | None, costs: Callable[[], PassCosts]
    ) -> dict[int, Tree]:
        """Each tree grows as if all others were its size. Then they share the budget."""
        lengths = {row: context.length for row, context in contexts.items()}
        by_size = {row: costs().at(length, len(contexts)) for row, length in lengths.items()}
        trees = {row: self._grow(context, by_size[row]) for row, context in contexts.items()}
        alone = {row: sum(tree.chances) for row, tree in trees.items()} if propose else {}
        budgets = {row: contexts[row].learned.drafter_budget for row in alone}
        asking = [row for row in alone if contexts[row].room and budgets[row].affords(alone[row])]
        if propose and asking:
            guides, spent = propose(asking)
            for row, guide in guides.items():
                cost, per_token = by_size[row], by_size[row][len(trees[row]) - 1] / alone[row]
                tree = trees[row] = self._grow(contexts[row], cost + spent, guide.offers)
                saved = sum(tree.chances) * per_token - cost[len(tree) - 1] - spent
                budgets[row].book(alone[row], float(saved / cost[0]))
        return fit_budget(trees, lengths, costs()) if len(trees) > 1 else trees

    def learn(
        self,
        context: DraftContext,
        tree: Tree,
        path: Sequence[int],
        predictions: Predictions | None,
    ) -> None:
        super().learn(context, tree, path, predictions)
        if predictions:
            lasts = context.learned.learns and not context.has_grammar
            self._sources(context).observe(tree.tokens, predictions, path, lasts)

    def _sources(self, context: DraftContext) -> CandidateSources:
        if context.sources is None:
            assert context.lookup
            table = context.learned.successors
            context.sources = CandidateSources(
                context.lookup, table, self.token_classes, context.retrieval
            )
        return context.sources

    def _grow(self, context: DraftContext, costs: Floats, offers: np.ndarray = NO_OFFERS) -> Tree:
        """A model drafter's `offers` join the candidates."""
        depth, weights = min(context.room, LARGEST_TREE), context.calibrator.weights
        growth = Growth(costs, depth, context.branches, weights)
        size = grow(self._sources(context).view(offers), self.network, growth, self.work)
        nodes = self.work.nodes[:size]
        return Tree(
            nodes["token"].tolist(),
            nodes["parent"].tolist(),
            "merged" if size > 1 else "none",
            nodes["chance"].tolist(),
            [DRAFT_SOURCES[number] for number in nodes["source"].tolist()],
            nodes["signals"].copy(),
        )
