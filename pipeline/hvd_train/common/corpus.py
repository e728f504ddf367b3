"""Reads back the prompts and traces of a run."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from hvd.base.errors import HVDError
from hvd.base.keys import UNKEYED
from hvd.cache.automaton import Ints
from hvd.cache.retrieval.store import KEY_WORDS, MOST_OF_PROMPT, KeyedTokens, Keys
from hvd.native.logits import Predictions
from hvd_train.common.config import Split
from hvd_train.common.files import unit_hash
from hvd_train.common.tables import PROMPTS, TRACES, arrays, shards

_LEAST_SAMPLED, _MOST_SAMPLED = 8, 1024  # traces; one long one must not use up the tokens
_HELD_OUT_SHARE = 0.1


class TooLittleData(HVDError):
    """To train a predictor on. An estimate goes on without one."""


@dataclass(frozen=True, slots=True)
class PromptRow:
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
    owner: str = UNKEYED  # whose text it is


@dataclass(frozen=True, slots=True)
class Trace:
    request: PromptRow
    output: Ints
    was_cut: bool  # by the length limit, so what would have followed is unknown


def is_held_out(trace: Trace) -> bool:
    """From a drafter's training, so that the predictor can learn how it does on new text."""
    return unit_hash("held out", trace.request.group) < _HELD_OUT_SHARE


def read_requests(output: Path) -> list[PromptRow]:
    return list(stream_requests(output))


def stream_requests(output: Path) -> Iterator[PromptRow]:
    """Each row has arrays of its own, so that keeping it does not keep its whole file."""
    for path in shards(output / "prompts"):
        table = PROMPTS.read(path)
        columns = [
            map(np.copy, arrays(table[name])) if name.endswith("_ids") else table[name].to_pylist()
            for name in PROMPTS.schema.names[:-1]
        ]
        owners = table["owner"].fill_null(UNKEYED).to_pylist()  # version 1 has none
        yield from map(PromptRow, *columns, owners)


def read_traces(output: Path) -> list[Trace]:
    """In the order of the prompts, and without the target's top tokens."""
    found: dict[str, tuple[Ints, bool]] = {}
    for path in shards(output / "traces"):
        table = TRACES.read(path, ["id", "output_ids", "finish_reason"])
        cut = (reason == "length" for reason in table["finish_reason"].to_pylist())
        results = zip(arrays(table["output_ids"]), cut, strict=True)
        found.update(zip(table["id"].to_pylist(), results, strict=True))
    return [Trace(it, *found[it.id]) for it in only_requests(stream_requests(output), found)]


def only_requests(requests: Iterable[PromptRow], ids: Container[str]) -> Iterator[PromptRow]:
    """A server may have refused the others. The next turn takes over what it shared with one."""
    skipped = None
    for request in requests:
        if skipped and skipped.conversation == request.conversation:
            shared = min(skipped.shared_prefix, request.shared_prefix)
            parts = skipped.prompt_ids[: request.shared_prefix - shared], request.prompt_ids
            prompt = np.concatenate(parts)
            request = replace(request, turn=skipped.turn, shared_prefix=shared, prompt_ids=prompt)
        skipped = None if request.id in ids else request
        if not skipped:
            yield request


def common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def whole_prompts(requests: Iterable[PromptRow]) -> Iterator[Ints]:
    """`requests` must hold each conversation's turns in order, from its first."""
    prompt = np.empty(0, np.int32)
    for request in requests:
        prompt = np.concatenate([prompt[: request.shared_prefix], request.prompt_ids])
        yield prompt


def sample_traces(
    traces: list[Trace], split: Split, per_workload: int
) -> list[tuple[Trace, list[int]]]:
    """Distinct prompts of a split, each with a trace that stands alone. Workloads take turns."""
    inside = [trace for trace in traces if trace.request.split == split]
    taken: dict[str, dict[bytes, tuple[Trace, list[int]]]] = {}
    prompts = whole_prompts(trace.request for trace in inside)
    for trace, prompt in zip(inside, prompts, strict=True):
        same_workload = taken.setdefault(trace.request.workload, {})
        if len(same_workload) < per_workload and len(trace.output):
            row = trace.request
            alone = replace(row, conversation=row.id, turn=0, shared_prefix=0, prompt_ids=prompt)
            same_workload.setdefault(
                prompt.tobytes(), (replace(trace, request=alone), prompt.tolist())
            )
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


def first_sessions(traces: Sequence[Trace], tokens: int, largest: float = math.inf) -> set[str]:
    """Sessions up to the `largest` size, in a fixed shuffle, until they hold so many tokens."""
    sizes, taken = Counter[str](), set()
    for trace in traces:
        sizes[trace.request.group] += len(trace.output)
    for group in sorted(sizes, key=lambda group: unit_hash("text", group)):
        if tokens > 0 and sizes[group] <= largest:
            taken.add(group)
            tokens -= sizes[group]
    return taken


def read_predictions(output: Path, traces: Iterable[Trace]) -> dict[str, Predictions]:
    """The target's likeliest tokens along each trace, by id. Logs and servers give none."""
    found, wanted = {}, {trace.request.id for trace in traces}
    for path in shards(output / "traces"):
        table = TRACES.read(path, ["id", "top_ids", "top_probs"]).drop_null()
        for row, name in enumerate(table["id"].to_pylist()):
            if name in wanted:
                lists = (table[column][row].values for column in ("top_ids", "top_probs"))
                found[name] = Predictions(
                    *(np.array(rows.flatten()).reshape(len(rows), -1) for rows in lists)
                )
    return found


def read_states(output: Path, traces: Sequence[Trace]) -> dict[str, KeyedTokens]:
    """The keys of a prompt's end and of its output, by id. Logs and servers give none.

    `traces` must hold each conversation's turns in order, and their outputs may have been cut.
    """
    prompts = whole_prompts(trace.request for trace in traces)
    ends = {
        trace.request.id: prompt[-MOST_OF_PROMPT:].copy()
        for trace, prompt in zip(traces, prompts, strict=True)
    }
    found, lengths = {}, {trace.request.id: len(trace.output) for trace in traces}
    for name, whole, keys in stream_keys(output, ends):
        tokens = np.concatenate([ends[name], whole])[-len(keys) :]
        found[name] = KeyedTokens(tokens, keys).rows(slice(len(keys) - len(whole) + lengths[name]))
    return found


def stream_keys(output: Path, ids: Container[str]) -> Iterator[tuple[str, Ints, Keys]]:
    """Each trace's id, output and keys, the last of which is that of its last token."""
    for path in shards(output / "traces"):
        table = TRACES.read(path, ["id", "output_ids", "state_keys"]).drop_null()
        rows = zip(
            table["id"].to_pylist(), arrays(table["output_ids"]), table["state_keys"], strict=True
        )
        for name, tokens, keys in rows:
            if name in ids:
                yield name, tokens, np.frombuffer(keys.as_py(), np.int64).reshape(-1, KEY_WORDS)
