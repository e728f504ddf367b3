"""Races the drafters of some runs, each alone and with the cache, on the first run's test prompts.

python benchmarks/drafters.py artifacts/smollm2_135m_eagle3 artifacts/smollm2_135m_dflash
"""

from functools import partial
from pathlib import Path

import typer

from finished_run import FinishedRun
from hvd.base.commands import command
from hvd.drafters.recycling import TokenRecycling
from interleaving import interleave, print_table, ratio
from race import Ours


def main(runs: list[Path], prompts_per_workload: int = 5, max_new_tokens: int = 128):
    first, *others = finished = [FinishedRun(run) for run in runs]
    for run in others:
        run.stock = first.stock
    warm, recycling = first.runtime.warm, TokenRecycling(3)
    methods = {
        "greedy": Ours(first, "greedy", warm),
        "Token Recycling alone": Ours(first, "drafter", warm, drafter=recycling),
        "hvd_tree with no drafter": Ours(first, "hvd_tree", warm, drafter=recycling),
    }
    for run in finished:
        methods[f"{run.folder.name} alone"] = Ours(run, "drafter", run.runtime.warm)
        methods[f"{run.folder.name} in hvd_tree"] = Ours(run, "hvd_tree", run.runtime.warm)
    for method in methods.values():
        method([1, 2, 3] * 4, 4)
    prompts = [prompt for _, prompt in first.samples("test", prompts_per_workload)]
    _, results = interleave(
        {n: partial(it, most=max_new_tokens) for n, it in methods.items()}, prompts
    )
    seconds, rows = {name: [it["seconds"] for it in own] for name, own in results.items()}, []
    for name, own in results.items():
        rate = sum(len(it["tokens"]) for it in own) / sum(it["cycles"] for it in own)
        same = sum(a["tokens"] == b["tokens"] for a, b in zip(own, results["greedy"], strict=True))
        rows.append((name, f"{rate:.2f}", ratio(seconds, name, "greedy"), same))
    print(f"{first}; {len(prompts)} prompts")
    print_table(["method", "tokens/cycle", "vs greedy", "same output"], rows)


if __name__ == "__main__":
    typer.run(command()(main))
