"""Runs a bundle on a larger model of its family, with and without a draft model.

python benchmarks/larger_model.py artifacts/smollm2_360m HuggingFaceTB/SmolLM2-1.7B-Instruct \\
    HuggingFaceTB/SmolLM2-135M-Instruct
"""

from functools import partial
from pathlib import Path

import typer

from finished_run import FinishedRun
from hvd.base.commands import command
from hvd.base.settings import DraftSettings
from hvd.engine.loading import load_runtime
from hvd.engine.methods import make_policy
from hvd.requests.results import result_of
from hvd_train.evaluate.timing import run_request
from interleaving import interleave, print_table, ratio


def main(
    run: Path,
    model: str,
    draft_model: str,
    workloads: str = "editeval,mbpp,mt_bench",
    prompts: int = 2,
    max_new_tokens: int = 96,
):
    finished = FinishedRun(run, model)
    plain, predictor = finished.runtime, finished.predictor
    drafted = load_runtime(
        plain.model, finished.tokenizer, predictor, DraftSettings(model=draft_model)
    )
    entrants = {name: (plain, name) for name in ("greedy", "suffix", "hvd_tree")}
    entrants |= {f"{name}, draft model": (drafted, name) for name in ("hvd", "hvd_tree")}
    contenders = {}
    for name, (runtime, method) in entrants.items():
        policy = make_policy(method, predictor, 2 if method == "hvd" else None)
        contenders[name] = partial(run_request, runtime, policy=policy, tenant=plain.new_tenant())
        contenders[name]([1, 2, 3], 2)
        contenders[name] = partial(contenders[name], most=max_new_tokens)
    samples = finished.samples("test", prompts, workloads.split(","))
    _, results = interleave(contenders, [prompt for _, prompt in samples])
    results = {name: list(map(result_of, requests)) for name, requests in results.items()}

    seconds = {name: [result.stats.seconds for result in found] for name, found in results.items()}
    rows = []
    for name, found in results.items():
        tokens, cycles = sum(len(r.token_ids) for r in found), sum(r.stats.cycles for r in found)
        same = sum(
            a.token_ids == b.token_ids for a, b in zip(found, results["greedy"], strict=True)
        )
        speed = f"{tokens / sum(seconds[name]):.1f}", f"{tokens / cycles:.2f}"
        rows.append((name, *speed, ratio(seconds, name, "greedy"), same))
    print(f"{finished}, {len(samples)} prompts")
    print_table(["method", "tokens/s", "tokens/cycle", "vs greedy", "same"], rows)


if __name__ == "__main__":
    typer.run(command()(main))
