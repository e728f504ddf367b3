"""Plays the calls through what `hvd serve` would run, and through vLLM's own `suffix`."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from hvd.allocation.policy import Policy
from hvd.base.constants import SERVED_DRAFT_TOKENS
from hvd.base.files import cache_folder, digest, remembered
from hvd.base.machine import describe_machine
from hvd.base.settings import CacheSettings
from hvd.base.source_code import code_digest
from hvd.bundle.manifest import ACCEPTANCE_WEIGHTS, TEXT_WEIGHTS, WEIGHTS
from hvd.bundle.predictor import Predictor
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import make_policy, served_policy
from hvd.engine.tenant import Tenant
from hvd_train.common.progress import Advance, progress
from hvd_train.evaluate.estimate.costs import ServerCosts, prompt_sizes
from hvd_train.simulation.batches import proposer_seconds, spread_calls
from hvd_train.simulation.cycles import Simulator
from hvd_train.simulation.drafts import NO_FALLBACK
from hvd_train.simulation.intervals import ratio
from hvd_train.simulation.loops import without_loops
from hvd_train.simulation.traffic import Traffic

CONCURRENCIES = (1, 8, 32)
# The defaults of that version, which drafts with arctic-inference.
VLLM_VERSION = "0.33"
VLLM_OUTPUTS = 10_000  # that its cache holds
_VLLM_SUFFIX = CacheSettings(max_depth=24, max_draft_tokens=24, max_tokens=100_000_000)
LONGER_DRAFTS = 4  # as `suffix_decoding_max_spec_factor`; the default is timid for a GPU
_UNTRAINED = CacheSettings(factor=4)  # without a predictor, the cache's own score cuts the drafts
_TREE_NODES = 1 + SERVED_DRAFT_TOKENS
_NETWORKS = WEIGHTS, ACCEPTANCE_WEIGHTS, TEXT_WEIGHTS
_TIMED_DRAFTS = 1024  # at each concurrency


class _Steps(NamedTuple):
    """Of each counted call."""

    taken: Any
    drafted: Any


class ServingEstimate:
    def __init__(self, traffic: Traffic, warm: WarmCache, costs: ServerCosts) -> None:
        """`warm` is what came before the traffic's first scored call."""
        self._traffic, self._warm, self._costs = traffic, warm, costs
        self._weights: list[str | None] = []  # the checksums of the networks that are timed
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
        shapes = {"hvd": predictor.bundle.manifest.method if predictor else "suffix"}
        if predictor and predictor.acceptance:
            shapes["hvd_trees"] = "hvd_tree"
        if predictor:
            self._weights = [predictor.bundle.manifest.sha256.get(it) for it in _NETWORKS]
        settings = predictor.bundle.manifest.cache if predictor else _UNTRAINED
        with progress("evaluate (serving)", 2 + len(shapes) * len(CONCURRENCIES)) as advance:
            peers = [self._suffix(factor, advance) for factor in (1, LONGER_DRAFTS)]
            served = {
                name: {"method": method, "trained": predictor is not None}
                | self._ours(
                    served_policy(method, predictor, False), settings, name, peers, advance
                )
                for name, method in shapes.items()
            }
        free = dict.fromkeys(CONCURRENCIES, 0.0)
        default, tuned = (self._figures(dict.fromkeys(CONCURRENCIES, it), free) for it in peers)
        return served | {
            "vllm_suffix": {"version": VLLM_VERSION, **default, "longer_drafts": tuned}
        }

    def _suffix(self, factor: int, advance: Advance) -> _Steps:
        """To its credit, it forgets nothing while the scored calls run."""
        settings = _VLLM_SUFFIX.model_copy(update={"factor": factor})
        warm = replace(self._warm, outputs=self._warm.outputs[-VLLM_OUTPUTS:])
        steps = self._play(make_policy("suffix", None), settings, warm, 1, branches=False)
        advance(1)
        return steps

    def _ours(
        self,
        policy: Policy,
        settings: CacheSettings,
        shape: str,
        peers: list[_Steps],
        advance: Advance,
    ) -> dict[str, Any]:
        """Each concurrency is played, since it drafts less under load."""
        branches, steps = shape == "hvd_trees", {}
        for rows in CONCURRENCIES:
            steps[rows] = self._play(policy, settings, self._warm, rows, branches)
            advance(1)
        proposer = self._proposer_costs(policy, settings, branches)
        figures = self._figures(steps, proposer)
        for rows, each in steps.items():
            rival = min((self._time(peer, rows) for peer in peers), key=np.sum)
            gain = ratio(
                "over_suffix", rival, self._time(each, rows, proposer[rows]), self._sessions
            )
            figures["concurrency"][str(rows)] |= gain | {"proposer_cost": proposer[rows]}
        return figures

    def _proposer_costs(
        self, policy: Policy, settings: CacheSettings, branches: bool
    ) -> dict[int, float]:
        if self._costs.proposer is not None:
            return dict.fromkeys(CONCURRENCIES, self._costs.proposer)

        def measure() -> list[float]:
            served = Tenant(settings, self._warm), policy, spread_calls(self._traffic.scored)
            how: dict[str, Any] = {"branches": branches, "most_nodes": _TREE_NODES}
            whole_step, drafts = self._costs.share(1), min(_TIMED_DRAFTS, int(self._tokens.sum()))
            return [
                proposer_seconds(*served, whole_step, rows, -(-drafts // rows), **how)
                for rows in CONCURRENCIES
            ]

        # It is kept, so that the same logs give the same figures again on this machine.
        machine = describe_machine(torch.device("cpu")), code_digest(__name__)
        history = sum(map(len, self._warm.outputs)), settings, self._weights
        work = type(policy).__name__, branches, history, self._tokens.tolist(), asdict(self._costs)
        kept = cache_folder() / "costs" / f"proposer-{digest([machine, work])[:16]}.json"
        passes = np.array(remembered(kept, measure)) / self._costs.pass_seconds
        return dict(zip(CONCURRENCIES, passes.tolist(), strict=True))

    def _play(
        self, policy: Policy, settings: CacheSettings, warm: WarmCache, rows: int, branches: bool
    ) -> _Steps:
        room = sum(len(trace.output) for trace, _ in self._traffic.later)
        simulator = Simulator(
            SuffixCache(settings, warm.outputs, room=min(room, settings.max_tokens)),
            warm,
            self._costs.share(rows),
            NO_FALLBACK,
            branches=branches,
            served_tokens=SERVED_DRAFT_TOKENS,
            most_nodes=_TREE_NODES,
        )
        tallies = simulator.run({0: policy}, self._traffic)[0]
        return _Steps(*np.array([(tallies[n].cycles, tallies[n].drafted) for n in self._counted]).T)

    def _time(self, steps: _Steps, concurrency: int, proposer: float = 0) -> Any:
        """Each call's share of the server's time, with its prompt."""
        drafted, share = steps.drafted / steps.taken, self._costs.share(concurrency)
        step = share.of_pass(1 + drafted, self._contexts, self._contexts * drafted) + proposer
        return self._prompts + steps.taken * step

    def _figures(self, steps: dict[int, _Steps], proposer: dict[int, float]) -> dict[str, Any]:
        def per_step(rows: int) -> dict[str, Any]:
            figures = ratio("tokens_per_step", self._tokens, steps[rows].taken, self._sessions)
            drafted = {"drafted_per_step": steps[rows].drafted.sum() / steps[rows].taken.sum()}
            return {name: value and max(1.0, value) for name, value in figures.items()} | drafted

        def speedup(rows: int) -> dict[str, Any]:
            time = self._time(steps[rows], rows, proposer[rows])
            return ratio("speedup", self._plain[rows], time, self._sessions)

        by_load = {str(rows): per_step(rows) | speedup(rows) for rows in CONCURRENCIES}
        return {**per_step(1), "concurrency": by_load}
