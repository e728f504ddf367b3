"""Scores a bundle on the test split: the predictor's quality, and each method's speed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from hvd.allocation.tree_allocator import CandidateSources
from hvd.bundle.manifest import WEIGHTS
from hvd.bundle.predictor import Predictor
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import PAPER_THRESHOLD, Policy, make_policy
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, read_traces, sample_traces, whole_prompts
from hvd_train.common.files import write_json
from hvd_train.evaluate.bare_prompts import without_template
from hvd_train.evaluate.timing import Record, Timer, machine
from hvd_train.export.tuning import ASSUMED_COSTS, ASSUMED_DRAFT_TOKENS, assumed_fallback
from hvd_train.replay.states import lookups, replay_traces
from hvd_train.simulation.cursor import simulate_tree
from hvd_train.simulation.cycles import CostModel, Tally, simulate
from hvd_train.simulation.drafts import make_course
from hvd_train.traces.write import LOGS_WARNING
from hvd_train.training.dataset import States
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import predictor_quality

REQUESTS = "requests.json"  # each test request's share of the metrics, for the report
_OUTPUT = ("token_ids", "token_sources")

Metrics = dict[str, Any]
Item = TypeVar("Item")


def evaluate_bundle(config: Config, output: Path, bundle: Path) -> None:
    folder = output / "evaluate"
    predictor = Predictor.load(bundle)
    network = FeatureNetwork.load(predictor.bundle.check(WEIGHTS))
    traces = read_traces(output)
    test_states = States(output / "replay", "test")
    (folder / "prompts").mkdir(parents=True, exist_ok=True)  # DVC expects it, timed or not
    timer = None
    if config.traces.source == "model":
        samples = sample_traces(traces, "test", config.evaluate.prompts_per_workload)
        timer = Timer(config, predictor, policies(predictor), folder / "prompts")
        speeds, requests = _measured(config, predictor, timer.records(samples))
        if config.evaluate.without_template:
            bare = timer.records(without_template(config, samples))
            speeds["without_template"] = _measured(config, predictor, bare)[0]["methods"]
    else:
        speeds, requests = _estimated(config, predictor, network, traces)
    write_json(folder / REQUESTS, {"format_version": 1, "requests": requests})
    metrics = {
        "format_version": 1,
        "target": {"model": config.target.model, "dtype": config.target.dtype},
        "synthetic": any(config.prompts.workloads[name].builtin for name in speeds["workloads"]),
        "predictor": predictor_quality(network, test_states, config.train.threshold),
        **speeds,
    }
    write_json(folder / "metrics.json", metrics)
    if timer:
        timer.remove_stale_records()


def policies(predictor: Predictor) -> dict[str, Policy]:
    """The paper's five methods at their tuned thresholds, the bundle's others, and tau = 6."""
    methods = ("greedy", "drafter", "suffix", "frequency_hybrid", *predictor.methods)
    tuned = {method: make_policy(method, predictor) for method in methods}
    return {**tuned, "hvd_tau6": make_policy("hvd", predictor, PAPER_THRESHOLD)}


def _measured(
    config: Config, predictor: Predictor, records: list[Record]
) -> tuple[Metrics, list[Record]]:
    def summarise(some: Sequence[Record]) -> Metrics:
        methods = {}
        for name, policy in policies(predictor).items():
            runs = [record["methods"][name] for record in some]
            tally = Tally.total(map(_tally_of, runs))
            same = sum(
                run["token_ids"] == record["methods"]["greedy"]["token_ids"]
                for run, record in zip(runs, some, strict=True)
            )
            methods[name] = {
                "tokens_per_s": tally.tokens / tally.cost,
                "ms_per_cycle": 1000 * tally.cost / tally.cycles,
                "identical_to_greedy": same / len(some),
                **_cycle_metrics(tally, policy),
            }
        for method in methods.values():
            method["speedup"] = method["tokens_per_s"] / methods["greedy"]["tokens_per_s"]
        return {"prompts": len(some), "methods": methods}

    requests = [
        {
            **{key: record[key] for key in ("id", "workload")},
            **{key: record["methods"][predictor.bundle.manifest.method][key] for key in _OUTPUT},
            "methods": {
                name: {**asdict(_tally_of(run)), "by_source": run["by_source"]}
                for name, run in record["methods"].items()
            },
        }
        for record in records
    ]
    speeds = {
        "estimate": False,
        "machine": machine(config.target.device),
        "logit_margin": max(record["logit_margin"] for record in records),
        "largest_logit_gap": max(record["largest_logit_gap"] for record in records),
        **_by_workload(summarise, records, [record["workload"] for record in records]),
    }
    return speeds, requests


def _tally_of(run: Record) -> Tally:
    return Tally(len(run["token_ids"]), run["cycles"], run["cache_cycles"], run["seconds"])


def _estimated(
    config: Config, predictor: Predictor, network: FeatureNetwork, traces: list[Trace]
) -> tuple[Metrics, list[Record]]:
    manifest = predictor.bundle.manifest
    warm = predictor.bundle.warm_cache(manifest.target.vocab_size)
    fallback = assumed_fallback(warm, manifest.drafter)
    tests = [trace for trace in traces if trace.request.split == "test"]
    cache = SuffixCache(manifest.cache, warm.outputs)
    replayed = replay_traces(cache, tests, predictor.token_classes)
    prompts = whole_prompts(trace.request for trace in tests)
    courses = []
    for trace, prompt, (features, accepted) in zip(tests, prompts, replayed, strict=True):
        offers = fallback.offers(int(prompt[-1]), trace.output.tolist())
        courses.append(make_course(trace.request.workload, features, accepted, network, offers))
    assumed = config.export.costs or ASSUMED_COSTS
    costs = CostModel.linear(assumed.token, assumed.drafter)

    by_name = policies(predictor)
    by_name.pop("sv", None)  # it needs its models
    tallies: dict[str, list[Tally]] = {name: [] for name in by_name}
    for name, policy in by_name.items():
        if name == "hvd_tree":
            allocator = predictor.allocator(costs.of_trees())
            for trace, lookup in lookups(cache, tests):
                sources = CandidateSources(lookup, warm.successors, predictor.token_classes)
                tallies[name].append(simulate_tree(allocator, sources, trace.output, None))
        else:
            method = name.removesuffix("_tau6")
            tallies[name] = [simulate([one], method, policy.threshold, costs) for one in courses]

    def summarise(some: Sequence[int]) -> Metrics:
        methods = {}
        for name, policy in by_name.items():
            tally = Tally.total(tallies[name][index] for index in some)
            methods[name] = {
                **dict.fromkeys(("tokens_per_s", "ms_per_cycle", "identical_to_greedy")),
                **_cycle_metrics(tally, policy),
                "speedup": tally.tokens / tally.cost,
            }
        return {"prompts": len(some), "methods": methods}

    assumptions = [
        f"The fallback is Token Recycling with trees of "
        f"{manifest.drafter.draft_tokens or ASSUMED_DRAFT_TOKENS} tokens, from the bundle's table "
        "alone.",
        f"Verifying k draft tokens costs 1 + {assumed.token:g} k passes, and the prompt nothing.",
        *([LOGS_WARNING] if config.is_logged else []),
    ]
    requests = [
        {
            "id": trace.request.id,
            "workload": trace.request.workload,
            "methods": {name: asdict(each[index]) for name, each in tallies.items()},
        }
        for index, trace in enumerate(tests)
    ]
    speeds = {
        "estimate": True,
        "assumptions": assumptions,
        **_by_workload(summarise, range(len(courses)), [course.workload for course in courses]),
    }
    return speeds, requests


def _cycle_metrics(tally: Tally, policy: Policy) -> Metrics:
    return {
        "cycles_per_1k": 1000 * tally.cycles / tally.tokens,
        "mean_accepted": tally.tokens / tally.cycles - 1,
        "cache_share": tally.cache_cycles / tally.cycles,
        "threshold": policy.threshold if policy.payoff and policy.drafter else None,
    }


def _by_workload(
    summarise: Callable[[Sequence[Item]], Metrics], items: Sequence[Item], workloads: Sequence[str]
) -> Metrics:
    grouped: dict[str, list[Item]] = {}
    for item, workload in zip(items, workloads, strict=True):
        grouped.setdefault(workload, []).append(item)
    parts = {workload: summarise(some) for workload, some in grouped.items()}
    return {**summarise(items), "workloads": parts}
