"""Chooses each hybrid's threshold and the default method, by simulation on validation traces."""

import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

from hvd.allocation.costs import pass_costs
from hvd.allocation.tree_allocator import Allocator, CandidateSources
from hvd.base.settings import DraftSettings
from hvd.bundle.manifest import WarmCache
from hvd.bundle.predictor import as_network
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import TokenClasses
from hvd.cache.suffix_cache import SuffixCache
from hvd.drafters.kinds import make_drafter
from hvd.drafters.recycling import TokenRecycling
from hvd.targets.interface import Drafts
from hvd.targets.model import Model
from hvd_train.common.config import Config, Costs
from hvd_train.common.corpus import Trace, sample_tokens
from hvd_train.common.progress import progress
from hvd_train.common.target import stock_model, target_tokenizer
from hvd_train.simulation.cursor import Guides, read_predictions, simulate_tree
from hvd_train.simulation.cycles import CostModel, Course, Offers, Tally, simulate
from hvd_train.simulation.drafts import FixedRecycling, drafter_offers, make_course
from hvd_train.training.network import FeatureNetwork

THRESHOLDS = (0, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 12, 16)

# Without weights nothing can be timed, so logs assume a GPU's costs and a tree to suit them.
ASSUMED_COSTS = Costs(token=0.002)
ASSUMED_DRAFT_TOKENS = 63

Curves = dict[str, dict[float, float]]


@dataclass(frozen=True)
class Tuner:
    config: Config
    network: FeatureNetwork
    acceptance: FeatureNetwork
    token_classes: TokenClasses
    warm: WarmCache
    drafter: DraftSettings

    def speedups(self, traces: list[Trace], output: Path) -> tuple[Curves, float]:
        """The simulated speed-up over greedy of each hybrid by threshold, and of hvd_tree."""
        samples = sample_tokens(traces, "validation", self.config.export.tuning_tokens)
        has_model = self.config.traces.source == "model"
        offers, costs = self._with_model(samples) if has_model else self._without_model(samples)
        cache = SuffixCache(self.config.cache, self.warm.outputs)
        courses = self._courses(cache, samples, offers)
        greedy = simulate(courses, "greedy", 0, costs).cost
        thresholds = sorted({*map(float, THRESHOLDS), self.config.train.threshold})
        curves = {
            method: {at: greedy / simulate(courses, method, at, costs).cost for at in thresholds}
            for method in ("frequency_hybrid", "hvd")
        }
        return curves, greedy / self._cost_of_trees(cache, samples, offers, output, costs)

    def _with_model(self, samples: list[tuple[Trace, list[int]]]) -> tuple[list[Offers], CostModel]:
        model = Model(stock_model(self.config.target))
        if model.target.drafts == Drafts.NONE:
            return self._without_model(samples)
        tokenizer = target_tokenizer(self.config.target)
        drafter = make_drafter(self.drafter, model, tokenizer)
        offers, seconds = [], []
        with progress("export (tuning thresholds)", len(samples)) as advance:
            for trace, prompt in samples:
                offered, took = drafter_offers(
                    model, drafter, self.warm.successors, prompt, trace.output.tolist()
                )
                offers.append(offered)
                seconds += took
                advance(1)
        branches = model.target.drafts == Drafts.TREES
        if given := self.config.export.costs:
            return offers, replace(CostModel.linear(given.token, given.drafter), branches=branches)
        typical = sorted((prompt for _, prompt in samples), key=len)[len(samples) // 2]
        passes = pass_costs(model).at(len(typical)).tolist()
        proposal = statistics.median(seconds)
        return offers, CostModel(
            range(len(passes)), passes, proposal, in_seconds=True, branches=branches
        )

    def _without_model(
        self, samples: list[tuple[Trace, list[int]]]
    ) -> tuple[list[Offers], CostModel]:
        fallback = assumed_fallback(self.warm, self.drafter)
        offers = [fallback.offers(prompt[-1], trace.output.tolist()) for trace, prompt in samples]
        costs = self.config.export.costs or ASSUMED_COSTS
        return offers, CostModel.linear(costs.token, costs.drafter)

    def _courses(
        self, cache: SuffixCache, samples: list[tuple[Trace, list[int]]], offers: list[Offers]
    ) -> list[Course]:
        courses = []
        for (trace, prompt), fallback in zip(samples, offers, strict=True):
            with cache.trial(prompt) as lookup:
                features, accepted = lookup.replay(trace.output, self.token_classes)
            workload = trace.request.workload
            courses.append(make_course(workload, features, accepted, self.network, fallback))
        return courses

    def _cost_of_trees(
        self,
        cache: SuffixCache,
        samples: list[tuple[Trace, list[int]]],
        offers: list[Offers],
        output: Path,
        costs: CostModel,
    ) -> float:
        network = as_network(self.acceptance.arrays(), len(CANDIDATE_FEATURES))
        allocator = Allocator(network, self.token_classes, costs.of_trees(), costs.branches)
        predictions = read_predictions(output, {trace.request.id for trace, _ in samples})
        tallies, seconds_per_cycle = [], []
        has_helper = self.drafter.model and self.config.traces.source == "model"
        for (trace, prompt), offered in zip(samples, offers, strict=True):
            guides = Guides(offered.trees if has_helper else [], costs.drafter)
            with cache.trial(prompt) as lookup:
                sources = CandidateSources(lookup, self.warm.successors, self.token_classes)
                known = predictions.get(trace.request.id)
                started = time.perf_counter()
                tallies.append(simulate_tree(allocator, sources, trace.output, known, guides))
                seconds_per_cycle.append(
                    (time.perf_counter() - started) / max(1, tallies[-1].cycles)
                )
        total = Tally.total(tallies)
        # The median, since the first trace also loads the kernels.
        return total.cost + costs.in_seconds * total.cycles * statistics.median(seconds_per_cycle)


def assumed_fallback(warm: WarmCache, settings: DraftSettings) -> FixedRecycling:
    draft_tokens = settings.draft_tokens or ASSUMED_DRAFT_TOKENS
    return FixedRecycling(TokenRecycling(draft_tokens), warm.successors)
