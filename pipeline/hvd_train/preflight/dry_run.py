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

from hvd.allocation.measured_costs import LONGEST_TIMED_SPAN, TIMED_SHARE
from hvd.base.errors import HVDError, printable
from hvd.base.machine import free_bytes, pick_device
from hvd.cache.retrieval.store import MOST_OF_PROMPT
from hvd.targets.lean.linear import side_by_side
from hvd.targets.loading import DTYPES, context_limit
from hvd_train.common.config import SPLITS, Config
from hvd_train.common.footprint import GB, Footprint
from hvd_train.common.progress import listed, plain_table
from hvd_train.common.target import target_config
from hvd_train.preflight.checks import drafter_bytes
from hvd_train.prompts.turns import TurnEncoder, prompt_limit
from hvd_train.replay.offers import runs_drafter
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
        long = torch.ones(min(64 * 2**20, free_bytes(device) // 16), device=device)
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
    longest_prompt: int
    unreadable: list[str]  # workloads whose size is assumed

    @classmethod
    def sample(cls, config: Config) -> Self:
        encoder, caps = TurnEncoder.for_target(config), config.prompts.per_workload
        requests = timed = tokens = 0.0
        longest, unreadable = 0, []
        for name, workload in config.prompts.workloads.items():
            most = sum(caps.values()) if len(caps) == len(SPLITS) else workload.limit
            count, lengths = _workload_size(config, name, most, encoder)
            if not lengths:
                unreadable.append(name)
                count, lengths = most or _ASSUMED_ROWS, [min(_ASSUMED_PROMPT, prompt_limit(config))]
            requests, tokens = requests + count, tokens + count * statistics.mean(lengths)
            longest = max(longest, *lengths)
            if name not in config.prompts.train_only:
                tests = caps.get("test", count * config.prompts.test_share)
                timed += min(tests, count, config.evaluate.prompts_per_workload)
        return cls(requests, timed, tokens / max(1, requests), longest, unreadable)


def _workload_size(
    config: Config, name: str, most: int | None, encoder: TurnEncoder
) -> tuple[float, list[int]]:
    """Its requests, and the lengths of some. Local rows are counted; of the hub's, few are read."""
    workload = config.prompts.workloads[name]
    with suppress(HVDError):  # the preflight names the cause
        rows = (
            row
            for row in islice(read_workload(workload, config.prompts.root), most)
            if isinstance(row, Conversation)
        )
        sample = list(islice(rows, _SAMPLED_ROWS))
        turns = [turn for row in sample for turn in encoder.encode(row)[0]]
        is_local = workload.path or workload.builtin
        count = len(sample) + sum(1 for _ in rows) if is_local else most or _ASSUMED_ROWS
        lengths = [turn.shared_prefix + len(turn.prompt_ids) for turn in turns]
        return count * len(turns) / max(1, len(sample)), lengths
    return 0, []


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: float  # of the host
    disk: float
    on_device: float = 0  # the memory of the target's device, which may be the host's


@dataclass(frozen=True)
class DeviceMemory:
    """The most that each use of the target takes."""

    rows: int  # in a batch of traces, for prompts of the mean length
    traces: float
    decoding: float
    checking: float

    @classmethod
    def plan(cls, config: Config, data: Data, size: Footprint, device: torch.device) -> Self:
        model, output = size.model_bytes(device), config.traces.max_new_tokens
        free, longest = free_bytes(device) - model, data.longest_prompt

        def rows(prompt: int) -> int:
            most = min(data.requests, config.traces.batch_tokens // (prompt + output))
            return size.rows_that_fit(device, free, int(most), prompt, output)

        prompts = int(data.prompt_tokens), longest
        batch = max(size.batch_bytes(device, rows(prompt), prompt, output) for prompt in prompts)
        one, timing = size.decoding_bytes(device, longest, output), 0.0
        if device.type != "cpu":
            span = min(LONGEST_TIMED_SPAN, context_limit(target_config(config.target)))
            timing = min(span * size.kv_bytes_per_token, TIMED_SHARE * free)
        loaded = model + drafter_bytes(config, size)
        checking = max(timing, one, size.checking_bytes(longest + output))
        return cls(rows(prompts[0]), model + batch, loaded + max(timing, one), loaded + checking)


def estimate_stages(
    config: Config,
    data: Data,
    size: Footprint,
    speed: Speed,
    memory: DeviceMemory,
    output_tokens: int,
) -> dict[str, Estimate]:
    has_model = config.traces.source == "model"
    length, states = data.prompt_tokens + output_tokens, data.requests * output_tokens

    def compute(tokens: float) -> float:
        return has_model * 2 * size.parameters * tokens / speed.operations_per_s

    def generate(requests: float, batch: float) -> float:
        read = size.weight_bytes / batch + (length - output_tokens / 2) * size.kv_bytes_per_token
        step = max(has_model * read / speed.bytes_per_s, compute(1))
        return requests * (compute(data.prompt_tokens) + output_tokens * step)

    prompt_tokens = data.requests * data.prompt_tokens
    keyed = states + data.requests * min(data.prompt_tokens, MOST_OF_PROMPT)
    stages = {
        "prompts": Estimate(prompt_tokens / _TOKENISED_PER_S, 8 * prompt_tokens, 2 * prompt_tokens),
        "traces": Estimate(
            generate(data.requests, memory.rows),
            0,
            50 * states + 64 * keyed if has_model else 2 * states,
            memory.traces,
        ),
    }
    if head := config.drafter.train:
        layers, taps = (head.layers, 5) if head.kind == "dflash" else (1, 3)
        weights = (4 + 16 * layers) * size.hidden_size**2 + head.vocabulary * size.hidden_size
        tokens = data.requests * min(length, head.max_tokens)
        features = 2 * taps * size.hidden_size * tokens
        passes = 1 if features <= head.feature_cache_gb * GB else head.epochs
        learning = 6 * weights * head.steps_ahead * head.epochs * states / speed.operations_per_s
        stages["drafter"] = Estimate(
            passes * compute(tokens) + learning,
            min(features, head.feature_cache_gb * GB),
            12 * weights,
            memory.decoding + 16 * weights,
        )
    network = config.train.hidden_layers * config.train.hidden_size**2
    cached = min(states, config.cache.max_tokens)
    tuning = min(states, config.export.tuning_tokens) * length / output_tokens
    checks = compute(data.timed * 7 * length)
    drafted = runs_drafter(config) * min(states, config.replay.drafter_tokens)
    return stages | {
        "replay": Estimate(
            states / _REPLAY_STATES_PER_S + compute(drafted * length / output_tokens),
            300 * cached + 8 * states,
            35 * states,
            bool(drafted) * memory.decoding,
        ),
        "train": Estimate(
            config.train.epochs * states * (6 * network / speed.operations_per_s + 1e-6),
            300 * min(states, 2**19),
            16 * network,
        ),
        "export": Estimate(compute(tuning), 0, 4 * cached + 8 * network, memory.decoding),
        "evaluate": Estimate(
            _GREEDY_RUNS * generate(data.timed, 1) + checks,
            0,
            80 * data.timed * output_tokens,
            memory.checking,
        ),
    }


def print_dry_run(config: Config) -> None:
    target, has_model = config.target, config.traces.source == "model"
    target = target.unquantized() if config.drafter.train else target  # as that training loads it
    device, size = pick_device(target.device if has_model else "cpu"), Footprint.of_target(target)
    speed, data = Speed.measure(device, DTYPES[target.dtype]), Data.sample(config)
    memory = (
        DeviceMemory.plan(config, data, size, device) if has_model else DeviceMemory(1, 0, 0, 0)
    )
    lengths = min(TYPICAL_OUTPUT, config.traces.max_new_tokens), config.traces.max_new_tokens
    typical, longest = (estimate_stages(config, data, size, speed, memory, n) for n in lengths)

    memories = ["memory"] if device.type == "cpu" else ["GPU memory", "host memory"]
    table = plain_table(["stage", "time", "time at most", *memories, "disk"])
    for stage, most in longest.items():
        parts = [most.on_device, most.memory + _BASE_MEMORY]
        sizes = map(_size, [sum(parts)] if device.type == "cpu" else parts)
        times = _duration(typical[stage].seconds), _duration(most.seconds)
        table.add_row(stage, *times, *sizes, f"{most.disk / 2**20:.1f} MB")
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
        "They assume one device, and leave out downloads, loading and the driver's own memory."
    )
    if data.unreadable:
        names = printable(listed(data.unreadable))
        console.print(f"The sizes of these workloads are guessed, as they cannot be read: {names}.")


def _size(count: float) -> str:
    return f"{count / GB:.1f} GB" if count >= GB else f"{count / 2**20:.1f} MB"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
