"""Times the real decoder under each method, prompt by prompt, and keeps each prompt's result."""

import copy
import json
import re
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from hvd.allocation.policy import Policy
from hvd.base.constants import PAPER_THRESHOLD
from hvd.base.files import digest
from hvd.base.machine import describe_machine, pick_device
from hvd.base.source_code import code_digest
from hvd.bundle.predictor import Predictor
from hvd.engine.loading import load_runtime
from hvd.engine.loop import Engine
from hvd.engine.methods import make_policy
from hvd.engine.runtime import Runtime
from hvd.engine.tenant import Tenant
from hvd.requests.request import Request
from hvd.requests.results import result_of
from hvd.targets.model import Model
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace
from hvd_train.common.files import write_json
from hvd_train.common.progress import progress
from hvd_train.common.target import model_identity, stock_model, target_tokenizer
from hvd_train.evaluate.disturbance import TimedRun, disturbed, watched
from hvd_train.evaluate.exactness import Exactness, Gaps

RECORD_VERSION = 2
RECORD_NAME = r"[0-9a-f]{12}-[0-9a-f]{16}\.json"
_WARM_UP_TOKENS = 16
_REPEATS = 2  # of a disturbed run
_HOPELESS_PROMPTS = 2  # after so many in a row stay disturbed, repeating only wastes time

Timing = dict[str, Any]  # one prompt's runs


def machine(device_name: str) -> dict[str, Any]:
    return describe_machine(pick_device(device_name))


def policies(predictor: Predictor) -> dict[str, Policy]:
    """The paper's five methods at their tuned thresholds, the bundle's others, and tau = 6."""
    methods = ("greedy", "drafter", "suffix", "frequency_hybrid", *predictor.methods)
    tuned = {method: make_policy(method, predictor) for method in methods}
    return {**tuned, "hvd_tau6": make_policy("hvd", predictor, PAPER_THRESHOLD)}


def run_request(
    runtime: Runtime, prompt: list[int], most: int, policy: Policy, tenant: Tenant
) -> Request:
    """Greedy, on a copy of `tenant`. Copying is not part of the cycles' seconds."""
    engine = Engine(runtime, policy, copy.deepcopy(tenant))
    engine.add(request := Request(list(prompt), runtime.model.rules_for(prompt, most)))
    while not engine.is_idle:
        engine.step()
    return request


def _describe(request: Request, gaps: Gaps) -> Timing:
    by_source: dict[str, Any] = {}
    for cycle in request.cycles[1:]:  # the first also reads the prompt
        by_source.setdefault(cycle.source, Counter()).update(
            cycles=1, drafted=cycle.drafted, accepted=len(cycle.tokens) - 1, seconds=cycle.seconds
        )
    return {
        "token_ids": request.output,
        "token_sources": [source for cycle in request.cycles for source in cycle.sources],
        "by_source": {source: dict(totals) for source, totals in by_source.items()},
        "largest_logit_gap": gaps.largest,
        "outliers": gaps.outliers,
        **asdict(result_of(request).stats),
    }


class Timer:
    """Records in `folder` are reused if nothing that decides them has changed."""

    def __init__(self, config: Config, predictor: Predictor, folder: Path) -> None:
        self._config, self._predictor, self._folder = config, predictor, folder
        self._policies, target = policies(predictor), config.target
        conditions = [
            predictor.bundle.manifest,
            [
                model_identity(target.model, target.revision),
                target.precision,
                machine(target.device),
            ],
            config.traces.max_new_tokens,
            code_digest(__name__),
        ]
        self._conditions = digest(conditions)[:12]
        self._disturbed_in_a_row = 0

    def records(self, samples: list[tuple[Trace, list[int]]]) -> list[Timing]:
        records = []
        with progress("evaluate", len(samples)) as advance:
            for number, (trace, prompt) in enumerate(samples):
                name = f"{self._conditions}-{digest([trace.request.id, prompt])[:16]}.json"
                record = self._kept(self._folder / name)
                if record is None:
                    record = self._time(trace, prompt, number)
                    write_json(self._folder / name, {**record, "sha256": digest(record)})
                records.append(record)
                advance(1)
        return records

    def remove_stale_records(self) -> None:
        for path in self._folder.glob("*.json"):
            if re.fullmatch(RECORD_NAME, path.name) and not path.name.startswith(self._conditions):
                path.unlink()

    def _kept(self, path: Path) -> Timing | None:
        """It must be whole and undisturbed, and say what today's margin makes of it."""
        try:
            record: Timing = json.loads(path.read_bytes())
            if record.pop("sha256") != digest(record) or record["disturbed"]:
                return None
        except (AttributeError, FileNotFoundError, KeyError, RecursionError, TypeError, ValueError):
            return None
        margin = self._config.evaluate.logit_margin
        if margin is None:
            return record if record["default_check"] else None
        if record["largest_logit_gap"] <= margin and margin != record["logit_margin"]:
            for run in record["methods"].values():
                run["outliers"] = 0
            record["logit_margin"] = margin
        return record if margin == record["logit_margin"] else None

    def _time(self, trace: Trace, prompt: list[int], number: int) -> Timing:
        runtime, tenant, exactness = self._decoder
        names = list(self._policies)
        first = number % len(names)  # no method always runs first
        most = self._config.traces.max_new_tokens
        for policy in self._policies.values():  # no method pays for a capture
            runtime.capture(policy, len(prompt) + most)

        def run(name: str) -> TimedRun:
            return watched(lambda: run_request(runtime, prompt, most, self._policies[name], tenant))

        runs = {name: run(name) for name in names[first:] + names[:first]}
        for _ in range(_REPEATS if self._disturbed_in_a_row < _HOPELESS_PROMPTS else 0):
            for name in disturbed(runs):
                runs[name] = min(runs[name], run(name), key=lambda it: it.seconds)
        self._disturbed_in_a_row = self._disturbed_in_a_row + 1 if disturbed(runs) else 0
        outputs = {name: runs[name].request.output for name in names}
        gaps = exactness.check(trace.request.id, prompt, outputs)
        return {
            "format_version": RECORD_VERSION,
            "id": trace.request.id,
            "workload": trace.request.workload,
            "default_check": self._config.evaluate.logit_margin is None,
            "logit_margin": exactness.margin,
            "largest_logit_gap": max(each.largest for each in gaps.values()),
            "disturbed": disturbed(runs),
            "methods": {name: _describe(runs[name].request, gaps[name]) for name in names},
        }

    @cached_property
    def _decoder(self) -> tuple[Runtime, Tenant, Exactness]:
        stock = stock_model(self._config.target)
        runtime = load_runtime(Model(stock), target_tokenizer(self._config.target), self._predictor)
        runtime.corrects_costs = False  # or a prompt's cycles would hang on those timed before it
        tenant = runtime.new_tenant()
        for policy in self._policies.values():
            run_request(runtime, [0, 1, 2] * 4, _WARM_UP_TOKENS, policy, tenant)
        return runtime, tenant, Exactness(stock, runtime.model, self._config.evaluate.logit_margin)
