"""Reads back the prompts and traces of a run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from hvd.cache.automaton import Ints
from hvd_train.common.config import Split
from hvd_train.common.tables import PROMPTS, TRACES, arrays, shards

_LEAST_SAMPLED, _MOST_SAMPLED = 8, 1024  # traces; one long one must not use up the tokens


@dataclass(frozen=True, slots=True)
class Request:
    """A row of the prompts table. The turns of a conversation follow one another."""

    id: str
    workload: str
    split: Split
    group: str
    conversation: str
    turn: int
    time: float | None
    shared_prefix: int
    prompt_ids: Ints
    logged_ids: Ints


@dataclass(frozen=True, slots=True)
class Trace:
    request: Request
    output: Ints
    was_cut: bool  # by the length limit, so what would have followed is unknown


def read_requests(output: Path) -> list[Request]:
    requests: list[Request] = []
    for path in shards(output / "prompts"):
        table = PROMPTS.read(path)
        columns = [
            arrays(table[name]) if name.endswith("_ids") else table[name].to_pylist()
            for name in PROMPTS.schema.names
        ]
        requests += map(Request, *columns)
    return requests


def read_traces(output: Path) -> list[Trace]:
    """In the order of the prompts, and without the target's top tokens."""
    found: dict[str, tuple[Ints, bool]] = {}
    for path in shards(output / "traces"):
        table = TRACES.read(path, ["id", "output_ids", "finish_reason"])
        cut = (reason == "length" for reason in table["finish_reason"].to_pylist())
        results = zip(arrays(table["output_ids"]), cut, strict=True)
        found.update(zip(table["id"].to_pylist(), results, strict=True))
    return [Trace(request, *found[request.id]) for request in read_requests(output)]


def whole_prompts(requests: Iterable[Request]) -> Iterator[Ints]:
    """`requests` must hold each conversation's turns in order, from its first."""
    prompt = np.empty(0, np.int32)
    for request in requests:
        prompt = np.concatenate([prompt[: request.shared_prefix], request.prompt_ids])
        yield prompt


def sample_traces(
    traces: list[Trace], split: Split, per_workload: int
) -> list[tuple[Trace, list[int]]]:
    """Distinct prompts of a split, with their traces. The workloads take turns."""
    inside = [trace for trace in traces if trace.request.split == split]
    taken: dict[str, dict[bytes, tuple[Trace, list[int]]]] = {}
    prompts = whole_prompts(trace.request for trace in inside)
    for trace, prompt in zip(inside, prompts, strict=True):
        same_workload = taken.setdefault(trace.request.workload, {})
        if len(same_workload) < per_workload:
            same_workload.setdefault(prompt.tobytes(), (trace, prompt.tolist()))
    rounds = zip_longest(*(found.values() for found in taken.values()))
    return [sample for samples in rounds for sample in samples if sample]


def sample_tokens(traces: list[Trace], split: Split, tokens: int) -> list[tuple[Trace, list[int]]]:
    """Like `sample_traces`, with about so many output tokens in all."""
    workloads = {trace.request.workload for trace in traces}
    each = max(1, tokens // max(_LEAST_SAMPLED, len(workloads)))
    samples = []
    for trace, prompt in sample_traces(traces, split, _MOST_SAMPLED):
        if tokens <= 0:
            break
        samples.append((replace(trace, output=trace.output[:each]), prompt))
        tokens -= min(each, len(trace.output))
    return samples
