"""Times the real decoder under each method, prompt by prompt, and keeps each prompt's result."""

import copy
import json
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from hvd.base.machine import describe_machine
from hvd.bundle.predictor import Predictor
from hvd.engine.loop import Engine
from hvd.engine.methods import Policy
from hvd.engine.tenant import Tenant
from hvd.requests.request import Request
from hvd.requests.results import Result, result_of
from hvd.targets.lean.fixed import FixedTarget
from hvd.targets.loading import pick_device
from hvd.targets.model import Model
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace
from hvd_train.common.files import digest, write_json
from hvd_train.common.progress import progress
from hvd_train.common.target import model_identity, stock_model, target_tokenizer
from hvd_train.evaluate.exactness import Exactness

RECORD_VERSION = 2
_WARM_UP_TOKENS = 16

Record = dict[str, Any]  # one prompt's runs


def machine(device_name: str) -> dict[str, Any]:
    return describe_machine(pick_device(device_name))


def run_request(
    engine: Engine, prompt: list[int], most: int, policy: Policy, memory: Tenant
) -> Result:
    return result_of(_decode(engine, prompt, most, policy, memory))


def _decode(
    engine: Engine, prompt: list[int], most: int, policy: Policy, memory: Tenant
) -> Request:
    """Greedy, on a copy of `memory`. Copying is not part of the cycles' seconds."""
    request = Request(list(prompt), engine.model.rules_for(prompt, most))
    deque(engine.decode([request], policy, copy.deepcopy(memory)), maxlen=0)
    return request


def _describe(request: Request) -> Record:
    by_source: dict[str, Any] = {}
    for cycle in request.cycles[1:]:  # the first also reads the prompt
        by_source.setdefault(cycle.source, Counter()).update(
            cycles=1, drafted=cycle.drafted, accepted=len(cycle.tokens) - 1, seconds=cycle.seconds
        )
    return {
        "token_ids": request.output,
        "token_sources": [source for cycle in request.cycles for source in cycle.sources],
        "by_source": {source: dict(totals) for source, totals in by_source.items()},
        **asdict(result_of(request).stats),
    }


class Timer:
    """Records in `folder` are reused if nothing that decides them has changed."""

    def __init__(
        self, config: Config, predictor: Predictor, policies: Mapping[str, Policy], folder: Path
    ) -> None:
        self._config = config
        self._predictor = predictor
        self._policies = policies
        self._folder = folder
        target = config.target
        conditions = [
            predictor.bundle.manifest,
            {name: policy.threshold for name, policy in policies.items()},
            [model_identity(target.model, target.revision), target.dtype, machine(target.device)],
            config.traces.max_new_tokens,
            RECORD_VERSION,
        ]
        self._conditions = digest(conditions)[:12]

    def records(self, samples: list[tuple[Trace, list[int]]]) -> list[Record]:
        records = []
        with progress("evaluate", len(samples)) as advance:
            for number, (trace, prompt) in enumerate(samples):
                name = f"{self._conditions}-{digest([trace.request.id, prompt])[:16]}.json"
                record = self._kept(self._folder / name)
                if record is None:
                    record = self._time(trace, prompt, number)
                    write_json(self._folder / name, record)
                records.append(record)
                advance(1)
        return records

    def remove_stale_records(self) -> None:
        for path in self._folder.glob("*.json"):
            if not path.name.startswith(self._conditions):
                path.unlink()

    def _kept(self, path: Path) -> Record | None:
        """It must also pass today's check of exactness."""
        try:
            record: Record = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        margin = self._config.evaluate.logit_margin
        passes = (
            record["default_check"] if margin is None else record["largest_logit_gap"] <= margin
        )
        return record if passes else None

    def _time(self, trace: Trace, prompt: list[int], number: int) -> Record:
        engine, memory, exactness = self._decoder
        names = list(self._policies)
        first = number % len(names)  # no method always runs first
        most = self._config.traces.max_new_tokens
        if isinstance(target := engine.model.target, FixedTarget):  # no method pays for a capture
            for taps in ((), engine.fallback.taps):
                target.capture_all(len(prompt) + most, taps)
        requests = {
            name: _decode(engine, prompt, most, self._policies[name], memory)
            for name in names[first:] + names[:first]
        }
        outputs = {name: requests[name].output for name in names}
        return {
            "format_version": RECORD_VERSION,
            "id": trace.request.id,
            "workload": trace.request.workload,
            "default_check": self._config.evaluate.logit_margin is None,
            "logit_margin": exactness.margin,
            "largest_logit_gap": exactness.check(trace.request.id, prompt, outputs),
            "methods": {name: _describe(requests[name]) for name in names},
        }

    @cached_property
    def _decoder(self) -> tuple[Engine, Tenant, Exactness]:
        stock = stock_model(self._config.target)
        engine = Engine(Model(stock), target_tokenizer(self._config.target), self._predictor)
        memory = engine.new_memory()
        for policy in self._policies.values():
            run_request(engine, [0, 1, 2] * 4, _WARM_UP_TOKENS, policy, memory)
        return engine, memory, Exactness(stock, engine.model, self._config.evaluate.logit_margin)
