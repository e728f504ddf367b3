"""What allocation knows of a request, and what it has learnt from earlier ones."""

from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from hvd.allocation.calibrator import Calibrator
from hvd.allocation.drafter_budget import DrafterBudget
from hvd.allocation.slots import Slot
from hvd.base.constants import LARGEST_TREE
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.retrieval.search import Retrieval
from hvd.cache.sources import CandidateSources
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import Lookup
from hvd.cache.text_model import TextModel


class LearnedState:
    def __init__(self, successors: Successors, learns: bool = False) -> None:
        self.successors = successors
        self.learns = learns  # whether a request may add to `successors`
        self.calibrators = {is_sampled: Calibrator() for is_sampled in (False, True)}
        self.drafter_budget = DrafterBudget()
        self.text_model: TextModel | None = None

    @property
    def calibration(self) -> np.ndarray:
        return np.array([calibrator.weights for calibrator in self.calibrators.values()])

    @classmethod
    def of(cls, warm: WarmCache, learns: bool = False) -> Self:
        """Weights that do not fit today's signals are left out, since they are soon learnt."""
        learned = cls(deepcopy(warm.successors) if learns else warm.successors, learns)
        learned.drafter_budget, known = DrafterBudget(warm.drafter_savings), warm.calibration
        learned.text_model = warm.text_model
        if (
            known is not None
            and known.shape == learned.calibration.shape
            and np.isfinite(known).all()
        ):
            for calibrator, weights in zip(learned.calibrators.values(), known, strict=True):
                calibrator.weights[:] = weights
        return learned


@dataclass
class DraftContext:
    """The decoder, the server and the simulation each keep one for every running request."""

    root: int  # its last token
    length: int
    max_length: int
    learned: LearnedState
    lookup: Lookup | None = None  # if the policy reads the cache
    is_sampled: bool = False
    branches: bool = True  # whether the target verifies trees, and not just chains
    has_grammar: bool = False  # so its predictions say nothing of other requests
    retrieval: Retrieval | None = None  # if the policy reads hidden states
    most_nodes: int = LARGEST_TREE  # of a tree that the allocator grows, with its root
    sources: CandidateSources | None = field(default=None, init=False)  # the tree allocator's

    @cached_property
    def slot(self) -> Slot:
        return Slot(
            state=self.lookup.state.ctypes.data if self.lookup else 0,
            weights=self.calibrator.weights.ctypes.data,
            branches=self.branches,
            is_sampled=self.is_sampled,
            lasts=self.learned.learns and not self.has_grammar,
        )

    @property
    def room(self) -> int:
        """The depth of the deepest draft that could be of use."""
        return self.max_length - self.length - 1

    @property
    def calibrator(self) -> Calibrator:
        return self.learned.calibrators[self.is_sampled]

    def draw_on(self, sources: CandidateSources) -> None:
        self.sources, self.slot.record["sources"] = sources, sources.address
