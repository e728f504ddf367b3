"""Estimates each stage's time, memory and disk, from the model's shape and this machine's speed."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from rich.console import Console

from hvd.base.errors import HVDError, printable
from hvd.targets.lean.linear import side_by_side
from hvd.targets.loading import DTYPES, load_config, pick_device
from hvd_train.common.config import SPLITS, Config
from hvd_train.common.footprint import GB, Footprint
from hvd_train.evaluate.summary import plain_table
from hvd_train.preflight.checks import drafter_bytes
from hvd_train.prompts.turns import TurnEncoder
from hvd_train.prompts.write import prompt_limit
from hvd_train.workloads.conversation import Conversation
from hvd_train.workloads.reading import read_workload

TYPICAL_OUTPUT = 512
_SAMPLED_ROWS = 20
_ASSUMED_PROMPT = 1000  # tokens, for a workload that cannot be read
_ASSUMED_ROWS = 1000
_EFFICIENCY = 0.6  # of a real pass, against bare matrix products
_GREEDY_RUNS = 4  # the seven evaluated methods together take about as long as this many greedy
_REPLAY_STATES_PER_S = 300_000
_TOKENISED_PER_S = 300_000
_BASE_MEMORY = GB


@dataclass(frozen=True)
class Speed:
    operations_per_s: float
    bytes_per_s: float

    @classmethod
    def measure(cls, device: torch.device, dtype: torch.dtype) -> Self:
        size = 4096 if device.type == "cuda" else 512
        square = torch.ones(size, size, device=device, dtype=dtype)
        multiply = side_by_side([square])
        long = torch.ones(64 * 2**20, device=device)
        return cls(
            _EFFICIENCY * 2 * size**3 / _seconds(lambda: multiply(square)[0, 0]),
            _EFFICIENCY * long.nbytes / _seconds(long.sum),
        )


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work().item()
        times.append(time.perf_counter() - started)
    return min(times)


@dataclass(frozen=True)
class Data:
    requests: float
    timed: float  # of the requests, those that evaluation decodes
    prompt_tokens: float  # on average

    @classmethod
    def sample(cls, config: Config) -> Self:
        encoder = TurnEncoder.for_target(config)
        requests = timed = tokens = 0.0
        for name in config.prompts.workloads:
            count, length = _workload_size(config, name, encoder)
            tests = config.prompts.per_workload.get("test", count * config.prompts.test_share)
            requests, tokens = requests + count, tokens + count * length
            if name not in config.prompts.train_only:
                timed += min(tests, count, config.evaluate.prompts_per_workload)
        return cls(requests, timed, tokens / max(1, requests))


def _workload_size(config: Config, name: str, encoder: TurnEncoder) -> tuple[float, float]:
    """Its requests, and their mean length. A local one is counted; of the hub's, a few are read."""
    workload, caps = config.prompts.workloads[name], config.prompts.per_workload
    most = sum(caps.values()) if len(caps) == len(SPLITS) else workload.limit
    with suppress(HVDError):
        rows = (
            row
            for row in islice(read_workload(workload, config.prompts.root), most)
            if isinstance(row, Conversation)
        )
        sample = list(islice(rows, _SAMPLED_ROWS))
        turns = [turn for row in sample for turn in encoder.encode(row)[0]]
        is_local = workload.path or workload.builtin
        count = len(sample) + sum(1 for _ in rows) if is_local else most or _ASSUMED_ROWS
        if turns:
            length = statistics.mean(turn.shared_prefix + len(turn.prompt_ids) for turn in turns)
            return count * len(turns) / len(sample), length
    return most or _ASSUMED_ROWS, min(_ASSUMED_PROMPT, prompt_limit(config))


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: float
    disk: float


def estimate_stages(
    config: Config, data: Data, size: Footprint, speed: Speed, output_tokens: int
) -> dict[str, Estimate]:
    device, has_model = pick_device(config.target.device), config.traces.source == "model"
    length, states = data.prompt_tokens + output_tokens, data.requests * output_tokens
    longest = data.prompt_tokens + config.traces.max_new_tokens
    drafter = drafter_bytes(config, size)
    decoder = has_model * (size.bytes_needed(device, int(longest)) + drafter)

    def compute(tokens: float) -> float:
        return has_model * 2 * size.parameters * tokens / speed.operations_per_s

    def generate(requests: float, batch: float) -> float:
        read = size.weight_bytes / batch + (length - output_tokens / 2) * size.kv_bytes_per_token
        step = max(has_model * read / speed.bytes_per_s, compute(1))
        return requests * (compute(data.prompt_tokens) + output_tokens * step)

    batch = max(1, config.traces.batch_tokens // longest)
    prompt_tokens = data.requests * data.prompt_tokens
    stages = {
        "prompts": Estimate(prompt_tokens / _TOKENISED_PER_S, 8 * prompt_tokens, 2 * prompt_tokens),
        "traces": Estimate(
            generate(data.requests, batch),
            has_model * size.bytes_needed(device, int(batch * longest)),
            (50 if has_model else 2) * states,
        ),
    }
    if head := config.drafter.train:
        weights = 20 * size.hidden_size**2 + head.vocabulary * size.hidden_size
        tokens = data.requests * min(length, head.max_tokens)
        features = 6 * size.hidden_size * tokens
        passes = 1 if features <= head.feature_cache_gb * GB else head.epochs
        learning = 6 * weights * head.steps_ahead * head.epochs * states / speed.operations_per_s
        memory = decoder + 16 * weights + min(features, head.feature_cache_gb * GB)
        stages["drafter"] = Estimate(passes * compute(tokens) + learning, memory, 12 * weights)
    network = config.train.hidden_layers * config.train.hidden_size**2
    cached = min(states, config.cache.max_tokens)
    tuning = min(states, config.export.tuning_tokens) * length / output_tokens
    checks = compute(data.timed * 7 * length)
    return stages | {
        "replay": Estimate(states / _REPLAY_STATES_PER_S, 300 * cached + 8 * states, 15 * states),
        "train": Estimate(
            config.train.epochs * states * (6 * network / speed.operations_per_s + 1e-6),
            300 * min(states, 2**19),
            16 * network,
        ),
        "export": Estimate(compute(tuning), decoder, 4 * cached + 8 * network),
        "evaluate": Estimate(
            _GREEDY_RUNS * generate(data.timed, 1) + checks,
            decoder,
            80 * data.timed * output_tokens,
        ),
    }


def print_dry_run(config: Config) -> None:
    target, device = config.target, pick_device(config.target.device)
    size = Footprint.of(load_config(target.model, target.revision), target.dtype)
    speed, data = Speed.measure(device, DTYPES[target.dtype]), Data.sample(config)
    lengths = min(TYPICAL_OUTPUT, config.traces.max_new_tokens), config.traces.max_new_tokens
    typical, longest = (estimate_stages(config, data, size, speed, length) for length in lengths)

    table = plain_table(["stage", "time", "time at most", "memory", "disk"])
    for stage, most in longest.items():
        sizes = (f"{(most.memory + _BASE_MEMORY) / GB:.1f} GB", f"{most.disk / 2**20:.1f} MB")
        table.add_row(stage, _duration(typical[stage].seconds), _duration(most.seconds), *sizes)
    totals = (sum(stage.seconds for stage in stages.values()) for stages in (typical, longest))
    table.add_row("total", *map(_duration, totals))
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.print(
        f"ESTIMATE for {printable(target.model)} on {device}: {data.requests:.0f} prompts of about "
        f"{data.prompt_tokens:.0f} tokens, {data.timed:.0f} of them timed"
    )
    console.print(table)
    console.print(
        f"The time is for outputs of {lengths[0]} tokens; the other columns, for {lengths[1]}. "
        "They assume one device, and leave out downloads and loading."
    )


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
