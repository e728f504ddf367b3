"""Scores a bundle on the test split: the predictor's quality, and each method's speed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hvd.allocation.paper_rule import PaperRule
from hvd.allocation.policy import Policy
from hvd.base.tree import DRAFT_SOURCES
from hvd.bundle.predictor import Predictor
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, read_traces, sample_traces
from hvd_train.common.files import write_json
from hvd_train.evaluate.bare_prompts import Samples, without_template
from hvd_train.evaluate.timing import Timer, Timing, machine, policies
from hvd_train.export.tuning import ASSUMED_COSTS, ASSUMED_DRAFT_TOKENS, assumed_simulator
from hvd_train.simulation.cycles import Tally
from hvd_train.traces.write import LOGS_WARNING
from hvd_train.training.dataset import States
from hvd_train.training.network import FeatureNetwork
from hvd_train.training.quality import predictor_quality

REQUESTS = "requests.json"  # each test request's share of the metrics, for the report
_OUTPUT = ("token_ids", "token_sources")
_TIMED = ("tokens_per_s", "ms_per_cycle", "identical_to_greedy")

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    """One request under every method."""

    trace: Trace
    tallies: Mapping[str, Tally]
    record: Timing | None = None  # if it was timed


def evaluate_bundle(config: Config, output: Path, folder: Path, bundle: Path | None = None) -> None:
    predictor, traces = Predictor.load(bundle or output / "export"), read_traces(output)
    (folder / "prompts").mkdir(parents=True, exist_ok=True)  # DVC expects it, timed or not
    measure = _measured if config.traces.source == "model" else _estimated
    conditions, scored = measure(config, predictor, traces, folder)
    method, by_name = predictor.bundle.manifest.method, policies(predictor)
    requests = [_describe(each, method) for each in scored]
    write_json(folder / REQUESTS, {"format_version": 1, "requests": requests})
    workloads: dict[str, list[Scored]] = {}
    for each in scored:
        workloads.setdefault(each.trace.request.workload, []).append(each)
    network, states = FeatureNetwork.of_bundle(predictor.bundle), States(output / "replay", "test")
    metrics = {
        "format_version": 1,
        "target": {"model": config.target.model, "dtype": config.target.dtype},
        "synthetic": any(config.prompts.workloads[name].builtin for name in workloads),
        "predictor": predictor_quality(network, states, config.train.threshold),
        **conditions,
        **_summarise(scored, by_name),
        "workloads": {name: _summarise(some, by_name) for name, some in workloads.items()},
    }
    write_json(folder / "metrics.json", metrics)


def _measured(
    config: Config, predictor: Predictor, traces: list[Trace], folder: Path
) -> tuple[Metrics, list[Scored]]:
    samples = sample_traces(traces, "test", config.evaluate.prompts_per_workload)
    timer = Timer(config, predictor, folder / "prompts")

    def timed(samples: Samples) -> list[Scored]:
        return [
            Scored(trace, {name: _tally(run) for name, run in record["methods"].items()}, record)
            for (trace, _), record in zip(samples, timer.records(samples), strict=True)
        ]

    scored = timed(samples)
    conditions = {"estimate": False, "machine": machine(config.target.device)}
    for key in ("logit_margin", "largest_logit_gap"):
        conditions[key] = max(each.record[key] for each in scored if each.record)
    if config.evaluate.without_template:
        bare = timed(without_template(config, samples))
        conditions["without_template"] = _summarise(bare, policies(predictor))["methods"]
    timer.remove_stale_records()
    return conditions, scored


def _tally(run: Timing) -> Tally:
    counts = len(run["token_ids"]), run["cycles"], run["cache_cycles"]
    return Tally(*counts, cost=run["seconds"], **run["accepted_by_source"])


def _estimated(
    config: Config, predictor: Predictor, traces: list[Trace], folder: Path
) -> tuple[Metrics, list[Scored]]:
    tests = [trace for trace in traces if trace.request.split == "test"]
    by_name = policies(predictor)
    by_name.pop("sv", None)  # it needs its models
    tallies = assumed_simulator(config, predictor).run(by_name, tests)
    tree_size = predictor.bundle.manifest.drafter.draft_tokens or ASSUMED_DRAFT_TOKENS
    token = (config.export.costs or ASSUMED_COSTS).token
    assumptions = [
        f"The fallback is Token Recycling with trees of {tree_size} tokens, from the bundle's "
        "table alone.",
        f"Verifying k draft tokens costs 1 + {token:g} k passes, and the prompt nothing.",
        *([LOGS_WARNING] if config.is_logged else []),
    ]
    scored = [
        Scored(trace, {name: each[number] for name, each in tallies.items()})
        for number, trace in enumerate(tests)
    ]
    return {"estimate": True, "assumptions": assumptions}, scored


def _describe(scored: Scored, default_method: str) -> Timing:
    request, methods = scored.trace.request, {n: asdict(t) for n, t in scored.tallies.items()}
    described = {"id": request.id, "workload": request.workload, "methods": methods}
    if scored.record:
        described |= {key: scored.record["methods"][default_method][key] for key in _OUTPUT}
        for name, run in scored.record["methods"].items():
            methods[name]["by_source"] = run["by_source"]
    return described


def _summarise(some: Sequence[Scored], by_name: Mapping[str, Policy]) -> Metrics:
    totals = {name: Tally.total(each.tallies[name] for each in some) for name in some[0].tallies}
    runs = [each.record["methods"] for each in some if each.record]
    methods, greedy = {}, totals["greedy"].tokens / totals["greedy"].cost
    for name, tally in totals.items():
        same = sum(run[name]["token_ids"] == run["greedy"]["token_ids"] for run in runs)
        timed = tally.tokens / tally.cost, 1000 * tally.cost / tally.cycles, same / len(some)
        rule = by_name[name]
        is_hybrid = isinstance(rule, PaperRule) and rule.payoff and rule.drafter
        methods[name] = {
            **(dict(zip(_TIMED, timed, strict=True)) if runs else dict.fromkeys(_TIMED)),
            "speedup": tally.tokens / tally.cost / greedy,
            "cycles_per_1k": 1000 * tally.cycles / tally.tokens,
            "mean_accepted": tally.tokens / tally.cycles - 1,
            "cache_share": tally.cache_cycles / tally.cycles,
            **{f"{it}_token_share": getattr(tally, it) / tally.tokens for it in DRAFT_SOURCES},
            "threshold": vars(rule)["threshold"] if is_hybrid else None,
        }
    return {"prompts": len(some), "methods": methods}
