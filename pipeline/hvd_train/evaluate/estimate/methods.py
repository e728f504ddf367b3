"""Scores the methods by replaying known outputs, where no model can be timed."""

from collections.abc import Mapping
from pathlib import Path

from hvd.allocation.costs import PassCosts
from hvd.allocation.policy import Policy
from hvd.bundle.predictor import Predictor
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd_train.common.config import ASSUMED_COSTS, Config
from hvd_train.common.corpus import Trace, first_sessions
from hvd_train.common.target import target_config
from hvd_train.evaluate.estimate.costs import ServerCosts
from hvd_train.evaluate.estimate.serving import ServingEstimate
from hvd_train.evaluate.estimate.verdict import cautions, verdict
from hvd_train.evaluate.scores import Metrics, Scored
from hvd_train.export.tuning import ASSUMED_DRAFT_TOKENS, assumed_simulator
from hvd_train.replay.warm_cache import warm_successors
from hvd_train.simulation.cycles import Simulator
from hvd_train.simulation.drafts import NO_FALLBACK
from hvd_train.simulation.traffic import Traffic
from hvd_train.traces.write import LOGS_WARNING

Policies = Mapping[str, Policy]


def estimate_bundle(
    config: Config, output: Path, predictor: Predictor, policies: Policies, traces: list[Trace]
) -> tuple[Metrics, list[Scored]]:
    """The decoder's methods meet the bundle's cache alone. A server also learns from its calls."""
    manifest = predictor.bundle.manifest
    bundled = predictor.bundle.warm_cache(manifest.target.vocab_size)

    def is_test(trace: Trace) -> bool:
        return trace.request.split == "test"

    def known_before(traffic: Traffic) -> WarmCache:
        if all(map(is_test, traces)) or not manifest.contains_user_text:
            return bundled
        successors = warm_successors(output, traffic.earlier, manifest.target.vocab_size)
        outputs = [trace.output for trace in traffic.earlier]
        return WarmCache(outputs, successors, text_model=bundled.text_model)

    shipped = ("test", "train") if manifest.contains_user_text else ("test",)
    replayed = first_sessions(list(filter(is_test, traces)), config.evaluate.replayed_tokens)
    known = [it for it in traces if it.request.split in shipped]
    alone = Traffic.of(
        [it for it in known if not is_test(it) or it.request.group in replayed], is_test, False
    )
    scored = _score(assumed_simulator(config, predictor, known_before(alone)), policies, alone)
    served = Traffic.of(traces, is_test, remembers=True)
    conditions = _conditions(config, served, known_before(served), predictor)
    tree = manifest.drafter.draft_tokens or ASSUMED_DRAFT_TOKENS
    fallback = f"The fallback is Token Recycling with trees of {tree} tokens, from a fixed table."
    conditions["assumptions"].insert(0, fallback)
    return conditions, scored


def estimate_untrained(
    config: Config, policies: Policies, traces: list[Trace], cause: str
) -> tuple[Metrics, list[Scored]]:
    """Nothing is trained on any call, so each is a test of what came before it."""
    traffic = Traffic.of(traces, lambda trace: True, remembers=True)
    cold = WarmCache.empty(target_config(config.target).vocab_size)
    costs = PassCosts.linear((config.export.costs or ASSUMED_COSTS).token)
    simulator = Simulator(SuffixCache(config.cache), cold, costs, NO_FALLBACK)
    return _conditions(config, traffic, cold, None, cause), _score(simulator, policies, traffic)


def _score(simulator: Simulator, policies: Policies, traffic: Traffic) -> list[Scored]:
    tallies = simulator.run(policies, traffic).items()
    return [
        Scored(trace, {name: each[number] for name, each in tallies})
        for number, trace in enumerate(traffic.scored)
    ]


def _conditions(
    config: Config,
    traffic: Traffic,
    warm: WarmCache,
    predictor: Predictor | None,
    cause: str | None = None,
) -> Metrics:
    costs = ServerCosts.of(config)
    estimate = ServingEstimate(traffic, warm, costs)
    serving, conditions = estimate.methods(predictor), estimate.conditions()
    (pays, text), of_logs = verdict(serving), [LOGS_WARNING] if config.is_logged else []
    doubts = [*cautions(conditions["sessions"], cause), *of_logs]
    return {
        "estimate": True,
        "assumptions": [
            f"Verifying k draft tokens costs 1 + {costs.token:g} k passes, and the prompt nothing.",
            *of_logs,
        ],
        "serving": serving,
        "serving_conditions": conditions,
        "verdict": {"pays": pays, "text": text, "cautions": doubts},
    }
