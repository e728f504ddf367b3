"""Plays the calls through what `hvd serve` would run, and through vLLM's own `suffix`."""

from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from hvd.allocation.policy import Policy
from hvd.base.constants import SERVED_DRAFT_TOKENS
from hvd.base.settings import CacheSettings
from hvd.bundle.predictor import Predictor
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import make_policy, served_policy
from hvd_train.common.progress import progress
from hvd_train.evaluate.estimate.costs import ServerCosts, prompt_sizes
from hvd_train.simulation.cycles import Simulator
from hvd_train.simulation.drafts import NO_FALLBACK
from hvd_train.simulation.intervals import ratio
from hvd_train.simulation.loops import without_loops
from hvd_train.simulation.traffic import Traffic

CONCURRENCIES = (1, 8, 32)
# The defaults of that version, which drafts with arctic-inference. Its cache holds 10,000 outputs.
VLLM_VERSION = "0.33"
_VLLM_SUFFIX = CacheSettings(max_depth=24, max_draft_tokens=24, max_tokens=2_000_000)
LONGER_DRAFTS = 4  # as `suffix_decoding_max_spec_factor`; the default is timid for a GPU
_UNTRAINED = CacheSettings(factor=4)  # without a predictor, the cache's own score cuts the drafts


class _Steps(NamedTuple):
    """Of each counted call."""

    taken: Any
    drafted: Any


class ServingEstimate:
    def __init__(self, traffic: Traffic, warm: WarmCache, costs: ServerCosts) -> None:
        """`warm` is what came before the traffic's first scored call."""
        self._traffic, self._warm, self._costs = traffic, warm, costs
        scored = traffic.scored
        self._counted = without_loops(range(len(scored)), lambda number: scored[number].output)
        calls, sizes = [scored[number] for number in self._counted], prompt_sizes(scored)
        self._sessions = [trace.request.group for trace in calls]
        self._tokens = np.array([len(trace.output) for trace in calls])
        lengths, unread = np.array([sizes[trace.request.id] for trace in calls]).T
        self._prompts = costs.of_prompts(lengths, unread)
        self._contexts = lengths + self._tokens / 2
        self._plain = {rows: self._time(_Steps(self._tokens, 0), rows) for rows in CONCURRENCIES}

    def conditions(self) -> dict[str, Any]:
        return {
            "calls": len(self._counted),
            "sessions": len(set(self._sessions)),
            "costs": asdict(self._costs),
            "prompt_share": {
                str(rows): self._prompts.sum() / time.sum() for rows, time in self._plain.items()
            },
        }

    def methods(self, predictor: Predictor | None) -> dict[str, Any]:
        method = predictor.bundle.manifest.method if predictor else "suffix"
        settings = predictor.bundle.manifest.cache if predictor else _UNTRAINED
        policy, suffix = served_policy(method, predictor, False), make_policy("suffix", None)
        longer = _VLLM_SUFFIX.model_copy(update={"factor": LONGER_DRAFTS})
        runs, steps = [(suffix, _VLLM_SUFFIX, 1), (suffix, longer, 1)], []
        runs += [(policy, settings, rows) for rows in CONCURRENCIES]  # it drafts less under load
        with progress("evaluate (serving)", len(runs)) as advance:
            for run in runs:
                steps.append(self._play(*run))
                advance(1)
        peers, ours = steps[:2], dict(zip(CONCURRENCIES, steps[2:], strict=True))
        default, tuned = (self._figures(dict.fromkeys(CONCURRENCIES, it), 0) for it in peers)
        hvd = self._figures(ours, self._costs.proposer)
        for rows, each in ours.items():
            rival = min((self._time(peer, rows) for peer in peers), key=np.sum)
            time = self._time(each, rows, self._costs.proposer)
            hvd["concurrency"][str(rows)] |= ratio("over_suffix", rival, time, self._sessions)
        return {
            "hvd": {"method": method, "trained": predictor is not None, **hvd},
            "vllm_suffix": {"version": VLLM_VERSION, **default, "longer_drafts": tuned},
        }

    def _play(self, policy: Policy, settings: CacheSettings, concurrency: int) -> _Steps:
        simulator = Simulator(
            SuffixCache(settings, self._warm.outputs),
            self._warm,
            self._costs.share(concurrency),
            NO_FALLBACK,
            branches=False,
            served_tokens=SERVED_DRAFT_TOKENS,
        )
        tallies = simulator.run({0: policy}, self._traffic)[0]
        return _Steps(*np.array([(tallies[n].cycles, tallies[n].drafted) for n in self._counted]).T)

    def _time(self, steps: _Steps, concurrency: int, proposer: float = 0) -> Any:
        """Each call's share of the server's time, with its prompt."""
        drafted, share = steps.drafted / steps.taken, self._costs.share(concurrency)
        step = share.of_pass(1 + drafted, self._contexts, self._contexts * drafted) + proposer
        return self._prompts + steps.taken * step

    def _figures(self, steps: dict[int, _Steps], proposer: float) -> dict[str, Any]:
        def per_step(rows: int) -> dict[str, Any]:
            figures = ratio("tokens_per_step", self._tokens, steps[rows].taken, self._sessions)
            return {name: value and max(1.0, value) for name, value in figures.items()}

        def speedup(rows: int) -> dict[str, Any]:
            time = self._time(steps[rows], rows, proposer)
            return ratio("speedup", self._plain[rows], time, self._sessions)

        by_load = {str(rows): per_step(rows) | speedup(rows) for rows in CONCURRENCIES}
        return {**per_step(1), "concurrency": by_load}
