"""Gets the target's greedy output for every prompt."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from hvd.models import Model
from hvd_train.config import Config
from hvd_train.corpus import Request, read_requests, whole_prompts
from hvd_train.files import digest
from hvd_train.generation import BatchGenerator, Generated, batches
from hvd_train.progress import note, progress
from hvd_train.target import model_identity, stock_model
from hvd_train.trace_store import TraceStore

_LOGGED_PER_SHARD = 4096

LOGS_WARNING = (
    "Logged responses stand in for the target's greedy output. Sampled responses, stripped "
    "reasoning or another model's answers shift every figure."
)


def trace_settings(config: Config) -> object:
    """Besides the prompt, all that decides a trace."""
    if config.is_logged:
        return "logged"
    target = config.target
    return [
        model_identity(target.model, target.revision),
        target.dtype,
        config.traces.max_new_tokens,
    ]


def write_traces(config: Config, output: Path) -> None:
    requests = read_requests(output)
    settings = digest(trace_settings(config)).encode()
    keys = {
        request.id: hashlib.sha256(
            b"|".join([settings, prompt.tobytes(), request.logged_ids.tobytes()])
        ).hexdigest()[:32]
        for request, prompt in zip(requests, whole_prompts(requests), strict=True)
    }
    store = TraceStore(output, keys)
    reused = len(keys) - sum(map(len, store.missing.values()))
    if config.is_logged:
        note(f"Warning: {LOGS_WARNING}")
        _copy_logged(requests, keys, store)
    elif store.missing:
        _generate(config, requests, keys, store)
    note(f"traces: {len(keys) - reused} new, {reused} reused")


def _copy_logged(requests: list[Request], keys: dict[str, str], store: TraceStore) -> None:
    answers = {keys[request.id]: request.logged_ids for request in requests}
    while shard := list(islice(store.missing, _LOGGED_PER_SHARD)):
        store.add(shard, [{"output_ids": answers[key], "finish_reason": "stop"} for key in shard])


def _generate(
    config: Config, requests: list[Request], keys: dict[str, str], store: TraceStore
) -> None:
    prompts = {
        keys[request.id]: prompt
        for request, prompt in zip(requests, whole_prompts(requests), strict=True)
        if keys[request.id] in store.missing
    }
    # Like lengths waste least padding. A fixed order gives a resumed run the same batches.
    order = sorted(prompts, key=lambda key: (len(prompts[key]), key))
    lengths = [len(prompts[key]) + config.traces.max_new_tokens for key in order]
    generate = _generator(config)
    with progress("traces", len(order)) as advance:
        for batch in batches(lengths, config.traces.batch_tokens):
            traces = generate([prompts[key].tolist() for key in order[batch]])
            store.add(order[batch], [vars(trace) for trace in traces])
            advance(len(traces))


def _generator(config: Config) -> Callable[[Sequence[list[int]]], list[Generated]]:
    model = Model(stock_model(config.target))
    return BatchGenerator(model, config.traces.max_new_tokens, config.traces.batch_tokens)
