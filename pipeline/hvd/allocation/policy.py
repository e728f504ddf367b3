"""A policy decides which drafts are verified. Its callers differ only in what they pass in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from hvd.allocation.context import DraftContext, LearnedState
from hvd.allocation.costs import PassCosts
from hvd.base.tree import Tree
from hvd.cache.suffix_cache import Reading

Contexts = Mapping[int, DraftContext]  # by row
# Asks the drafter about some rows. It gives their trees, and what each of them cost.
Propose = Callable[[Sequence[int]], tuple[Mapping[int, Tree], float]]
# "model" is the fallback drafter, unless that is Token Recycling.
DrafterRole = Literal["fallback", "model", "companion"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """This base class drafts nothing."""

    drafter: DrafterRole | None = None
    cuts: Literal["never", "batches", "always"] = "batches"  # drafts, to what their costs allow
    reads_predictions: bool = False  # the target's likeliest tokens, which take time to find
    reads_states: bool = False  # its hidden states, as keys for retrieval

    def reading(self, learned: LearnedState) -> Reading | None:
        """What a request's look-up must keep up to date. None if it needs no look-up."""
        return None

    def begin(self, context: DraftContext) -> None:
        """It is called once for each request, before any other."""

    def plan(
        self, contexts: Contexts, propose: Propose | None, costs: Callable[[], PassCosts]
    ) -> dict[int, Tree]:
        """Each row's draft. `costs` is called only if they matter, since it may time the model.

        A draft that has been calibrated stays in its request's slot, for `Ledger.commit`.
        """
        return {row: Tree.chain(context.root) for row, context in contexts.items()}
