"""The paper's rule, of which the methods drafter, suffix, frequency_hybrid and sv are cases."""

from collections.abc import Callable
from dataclasses import dataclass

from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.context import DraftContext, LearnedState
from hvd.allocation.costs import PassCosts
from hvd.allocation.policy import Contexts, Policy, Propose
from hvd.base.tree import Tree
from hvd.cache.suffix_cache import Lookup, Reading


@dataclass(frozen=True)
class PaperRule(Policy):
    """The cache's draft is verified when its payoff reaches the threshold, else the drafter's."""

    payoff: Callable[[Lookup], float] | None = None  # None: the cache offers nothing
    threshold: float = 0.0
    reads_text: bool = False  # whether `payoff` asks for the text model's opinion

    def reading(self, learned: LearnedState) -> Reading | None:
        text_model = learned.text_model if self.reads_text else None
        return Reading(text_model=text_model) if self.payoff else None

    def plan(
        self, contexts: Contexts, propose: Propose | None, costs: Callable[[], PassCosts]
    ) -> dict[int, Tree]:
        trees, spent = {row: self._from_cache(each) for row, each in contexts.items()}, 0.0
        if propose and (rest := [row for row in trees if len(trees[row]) == 1]):
            drafts, each_cost = propose(rest)
            spent = each_cost * len(rest)
            for row, tree in drafts.items():
                trees[row] = tree if contexts[row].branches else tree.first_chain()
        if self.cuts == "never" or (self.cuts == "batches" and len(trees) == 1):
            return trees
        trees = {row: contexts[row].calibrator.apply(tree) for row, tree in trees.items()}
        trees = fit_budget(trees, {row: contexts[row].length for row in trees}, costs(), spent)
        for row, tree in trees.items():
            contexts[row].slot.hold(tree)
        return trees

    def _from_cache(self, context: DraftContext) -> Tree:
        if self.payoff and context.lookup and (draft := context.lookup.draft[: context.room]):
            payoff = self.payoff(context.lookup)
            if payoff >= self.threshold:
                step = 1 - 1 / (1 + max(0.0, payoff))  # a run at this rate has that mean length
                return Tree.chain(context.root, draft, "cache", [step] * len(draft))
        return Tree.chain(context.root)
