"""Races HVD against vLLM's own speculation, all inside vLLM. Run it in `.venv-vllm`."""

import argparse
import json
import os
from collections import deque
from itertools import product
from pathlib import Path

from finished_run import FinishedRun
from hvd.serving.settings import ServingSettings
from hvd.serving.vllm.launch import plan_launch
from hvd_train.common.files import write_json
from interleaving import print_table
from vllm_engines import Remote

TOKENS_PER_TURN = 64
TUNING_TOKENS = 64
VLLM_OPTIONS = "--enforce-eager --max-model-len 1024 --kv-cache-memory-bytes 400M"
SETTINGS = {
    "ngram": [
        {"tokens": tokens, "min_n": least, "max_n": 8}
        for tokens, least in ((4, 2), (8, 2), (8, 3), (16, 3))
    ],
    "suffix": [
        {"tokens": 32, "max_tree_depth": 64, "max_spec_factor": factor, "min_token_prob": least}
        for factor, least in ((1, 0.1), (2, 0.1), (0.5, 0.3), (1, 0.3))
    ],
    "eagle3": [{"tokens": tokens} for tokens in (1, 2, 3, 5)],
}


def start_engines(run, options, only):
    bundle = str(run.folder / "export")
    common = [*options, "--no-enable-prefix-caching", "--max-num-seqs", "8"]
    plain = ["--model", run.name, "--dtype", run.dtype, *common]
    commands = {"plain": plain}
    for peer in SETTINGS:
        most = max(setting["tokens"] for setting in SETTINGS[peer])
        drafts = {"method": peer, "num_speculative_tokens": most}
        if peer == "eagle3":
            drafts["model"] = run.predictor.bundle.drafter().model
        commands[peer] = [*plain, "--speculative-config", json.dumps(drafts)]
    for name, uses_head in (("HVD", True), ("HVD --no-head", False)):
        launch = plan_launch(ServingSettings(bundle=bundle), common, uses_head=uses_head)
        os.environ |= launch.environment
        host = launch.arguments.index("--host")
        commands[name] = ["--model", *launch.arguments[:host], *launch.arguments[host + 2 :]]
    return {name: Remote(commands[name]) for name in only or commands}


def race(engines, settings, prompts, sampling, concurrency, warm):
    """The engines take turns every few tokens, so a slow moment hits them all alike."""
    for name, engine in engines.items():
        engine.begin(prompts, sampling, concurrency, warm, settings.get(name, {}))
    order, tokens, progress = deque(engines), 0, {}
    while not progress or any(len(each.outputs) < len(prompts) for each in progress.values()):
        order.rotate()
        tokens += TOKENS_PER_TURN
        progress = {name: engines[name].advance(tokens) for name in order}
    return {name: progress[name] for name in engines}


def speed(progress):
    return progress.tokens / progress.seconds


def tune(engines, *conditions):
    """Each peer's best setting. One engine that does not change cancels the machine's drift."""
    some = {name: engines[name] for name in (*SETTINGS, "HVD --no-head")}
    ratios = {peer: [] for peer in SETTINGS}
    for settings in zip(*SETTINGS.values(), strict=True):
        results = race(some, dict(zip(SETTINGS, settings, strict=True)), *conditions)
        for peer, each in ratios.items():
            each.append(speed(results[peer]) / speed(results["HVD --no-head"]))
    print("On validation, against HVD --no-head:", ratios, flush=True)
    return {peer: SETTINGS[peer][each.index(max(each))] for peer, each in ratios.items()}


def show(results, settings, is_greedy):
    best = max(speed(results[name]) for name in ("plain", *SETTINGS) if name in results)
    plain = next(iter(results.values())).outputs
    rows = [
        [
            name,
            f"{each.tokens / each.steps:.2f}",
            f"{speed(each):.1f}",
            f"{speed(each) / speed(results['suffix']):.2f}x",
            f"{speed(each) / best:.2f}x",
            sum(each.outputs[key] == plain[key] for key in plain) if is_greedy else "",
            each.tokens,
            settings.get(name, ""),
        ]
        for name, each in results.items()
    ]
    titles = ["", "tokens/step", "tokens/s", "of suffix", "of best peer", "identical"]
    print_table([*titles, "tokens", "setting"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run with an EAGLE3 head")
    parser.add_argument("--workload", default="editeval")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--temperature", type=float, nargs="+", default=[0, 0.7])
    parser.add_argument("--vllm", default=VLLM_OPTIONS, help="options for every engine")
    parser.add_argument("--only", nargs="+", help="suffix and other engines, once they are tuned")
    options = parser.parse_args()

    run = FinishedRun(options.run)
    test = [prompt for _, prompt in run.samples("test", options.prompts, [options.workload])]
    # Other workloads fill the batch where this one has too few.
    samples = run.samples("validation", max(options.concurrency) + 4)
    samples.sort(key=lambda sample: sample[0].request.workload != options.workload)
    validation = [prompt for _, prompt in samples]
    bundle = run.predictor.bundle
    warm = [each.tolist() for each in bundle.warm_cache(bundle.manifest.target.vocab_size).outputs]
    engines = start_engines(run, options.vllm.split(), options.only)
    race(engines, {}, validation[:2], {"max_tokens": 16, "temperature": 0.7}, 2, [])

    for temperature, concurrency in product(options.temperature, options.concurrency):
        print(f"\nTemperature {temperature:g}, concurrency {concurrency}, {len(test)} prompts")
        sampling = {"temperature": temperature, "max_tokens": options.max_tokens}
        kept = options.run / "serving" / f"{options.workload}-{temperature:g}-{concurrency}.json"
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            prompts, short = validation[: max(4, concurrency)], {"max_tokens": TUNING_TOKENS}
            write_json(kept, tune(engines, prompts, sampling | short, concurrency, warm))
        settings = json.loads(kept.read_text())
        show(race(engines, settings, test, sampling, concurrency, warm), settings, not temperature)


if __name__ == "__main__":
    main()
