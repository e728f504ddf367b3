"""Races replay against arctic-inference's suffix cache, on a finished run's traces.

python benchmarks/replay_speed.py artifacts/smollm2_360m

Our time has everything: building each fold's index, features, labels and the table. The peer's
has only its prompt indexing, look-ups and updates.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import typer
from arctic_inference.suffix_decoding import SuffixDecodingCache

from hvd import Predictor
from hvd.base.settings import CacheSettings
from hvd_train.common.corpus import read_traces, whole_prompts
from hvd_train.replay.states import plan_shards, replay_shard
from interleaving import interleave, print_table

SETTINGS = CacheSettings()
FOLDS = 4


def ours(traces, classes):
    started, scores = time.perf_counter(), []
    for shard in plan_shards(traces, FOLDS, SETTINGS.max_tokens):
        scores.append(replay_shard(shard, SETTINGS, classes)["suffix_score"].to_numpy().copy())
    return time.perf_counter() - started, np.concatenate(scores)


def arctic(traces):
    seconds, scores, depth = 0.0, [], SETTINGS.max_depth
    for shard in plan_shards(traces, FOLDS, SETTINGS.max_tokens):
        cache = SuffixDecodingCache(depth)
        for number, output in enumerate(shard.warm_outputs):
            cache.start_request(number, [])
            cache.add_active_response(number, output.tolist())
            cache.stop_request(number)
        prompts = whole_prompts(trace.request for trace in shard.traces)
        for trace, prompt in zip(shard.traces, prompts, strict=True):
            tokens = np.concatenate([prompt, trace.output])
            started = time.perf_counter()
            cache.start_request("replayed", prompt)
            for end in range(len(prompt), len(tokens)):
                context = tokens[max(0, end - depth) : end]
                scores.append(cache.speculate("replayed", context, SETTINGS.max_draft_tokens).score)
                cache.add_active_response("replayed", tokens[end : end + 1])
            seconds += time.perf_counter() - started
            cache.stop_request("replayed")
            cache.evict_cached_response("replayed")
    return seconds, np.array(scores)


def enlarged(traces, times, vocabulary):
    """Synthetic: each copy has its token ids shuffled, so that it is new text to the cache."""
    for copy in range(times):
        ids = np.random.default_rng(copy).permutation(vocabulary).astype(np.int32)
        for trace in traces:
            request = trace.request
            names = {
                key: f"{copy}{getattr(request, key)}" for key in ("id", "group", "conversation")
            }
            request = replace(request, prompt_ids=ids[request.prompt_ids], **names)
            yield replace(trace, request=request, output=ids[trace.output])


def cost_at(run, times):
    """In a new process: seconds, and how far its peak memory rose, in MB."""
    traces, predictor = read_traces(run), Predictor.load(run / "export")
    classes, vocabulary = predictor.token_classes, predictor.bundle.manifest.target.vocab_size
    ours(traces[:5], classes)
    before = psutil.Process().memory_info().rss
    seconds, _ = ours(list(enlarged(traces, times, vocabulary)), classes)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 2**20


def main(run: Path, rounds: int = 3):
    costs = {1: [], 10: [], 100: []}
    for times in list(costs) * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            costs[times].append(pool.submit(cost_at, run, times).result())

    traces, classes = read_traces(run), Predictor.load(run / "export").token_classes
    ours(traces[:5], classes)
    contenders = {"hvd": lambda _: ours(traces, classes), "arctic": lambda _: arctic(traces)}
    _, results = interleave(contenders, range(rounds))
    states = sum(len(trace.output) for trace in traces)
    rates = {name: states / statistics.median(s for s, _ in runs) for name, runs in results.items()}
    print_table(
        ["cache", "states/s", "vs arctic"],
        [(name, f"{rate:,.0f}", f"{rate / rates['arctic']:.1f}x") for name, rate in rates.items()],
    )
    same = np.isclose(results["hvd"][0][1], results["arctic"][0][1], atol=1e-4).mean()
    print(
        f"The suffix scores agree on {same:.1%} of {states:,} states; ties are broken differently."
    )
    medians = {times: np.median(found, axis=0) for times, found in costs.items()}
    print_table(
        ["states", "seconds", "added MB"],
        [(f"{times * states:,}", f"{s:.2f}", f"{mb:.0f}") for times, (s, mb) in medians.items()],
    )


if __name__ == "__main__":
    typer.run(main)
