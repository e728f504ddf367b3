"""Races our methods against `model.generate` on a finished run's held-out prompts.

python benchmarks/decoding.py artifacts/smollm2_360m editeval
"""

from functools import partial
from pathlib import Path

import torch
import typer

from hvd import Predictor
from hvd.commands import command
from hvd.decoder import build_engine, run_request
from hvd.loading import load_model, load_tokenizer
from hvd.models import Model
from hvd_train.corpus import read_traces, sample_traces
from hvd_train.evaluate import policies
from hvd_train.timing import machine
from interleaving import interleave, print_table, ratio

LOOKUP_SETTINGS = [(2, 2), (2, 3), (5, 3), (10, 2), (10, 3), (20, 3)]  # draft tokens, n-gram size


def generate(stock, max_new_tokens, prompt, **options):
    ids = torch.tensor([prompt], device=stock.device)
    mask = torch.ones_like(ids)
    output = stock.generate(
        ids, attention_mask=mask, do_sample=False, max_new_tokens=max_new_tokens, **options
    )
    return output[0, len(prompt) :].tolist()


def best_prompt_lookup(plain, prompts):
    contenders = {
        f"prompt lookup ({tokens} tokens, {ngram}-grams)": partial(
            plain, prompt_lookup_num_tokens=tokens, max_matching_ngram_size=ngram
        )
        for tokens, ngram in LOOKUP_SETTINGS
    }
    seconds, _ = interleave(contenders, prompts)
    print_table(["on validation", "seconds"], [(n, f"{sum(s):.1f}") for n, s in seconds.items()])
    best = min(seconds, key=lambda name: sum(seconds[name]))
    return best, contenders[best]


def main(
    run: Path, workload: str, prompts: int = 20, tuning_prompts: int = 2, max_new_tokens: int = 128
):
    predictor = Predictor.load(run / "export")
    target = predictor.bundle.manifest.target
    stock = load_model(target.model, target.dtype, revision=target.revision)
    engine = build_engine(Model(stock), load_tokenizer(target.model, target.revision), predictor)
    traces = [trace for trace in read_traces(run) if trace.request.workload == workload]
    tests, tuning = (
        [prompt for _, prompt in sample_traces(traces, split, count)]
        for split, count in (("test", prompts), ("validation", tuning_prompts))
    )

    plain = partial(generate, stock, max_new_tokens)
    lookup_name, lookup = best_prompt_lookup(plain, tuning)
    contenders = {"model.generate": plain, lookup_name: lookup}
    for name, policy in policies(predictor).items():
        decode = partial(run_request, engine, policy=policy, remember=False)
        decode(tuning[0], 16)
        contenders[name] = partial(decode, max_new_tokens=max_new_tokens)
    seconds, results = interleave(contenders, tests)

    print(f"{target.model}, {target.dtype}, {len(tests)} {workload} prompts, {machine('auto')}")
    baselines, rows = ["model.generate", lookup_name, "greedy", "suffix"], []
    for name, found in results.items():
        outputs = [getattr(result, "token_ids", result) for result in found]
        tokens = sum(map(len, outputs))
        cycles = sum(result.stats.cycles for result in found if hasattr(result, "stats"))
        same = sum(map(list.__eq__, outputs, results["model.generate"]))
        speed = f"{tokens / sum(seconds[name]):.1f}", f"{tokens / cycles:.2f}" if cycles else ""
        ratios = (ratio(seconds, name, baseline) for baseline in baselines)
        rows.append((name, *speed, *ratios, f"{same}/{len(tests)}"))
    titles = ["method", "tokens/s", "tokens/cycle", *(f"vs {name}" for name in baselines), "same"]
    print_table(titles, rows)


if __name__ == "__main__":
    typer.run(command()(main))
