"""Decodes beside a busy process, and then on a quiet machine with costs from the busy one.

python benchmarks/shared_machine.py artifacts/llama_race/SmolLM2-360M-Instruct
"""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import typer

from finished_run import FinishedRun
from hvd.allocation.live_costs import LiveCosts
from hvd.allocation.measured_costs import measure_costs
from hvd.base.commands import command
from interleaving import interleave, print_table, ratio
from race import Ours


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def compare(contenders, prompts):
    """Each against the first."""
    (seconds, results), first = interleave(contenders, prompts), next(iter(contenders))
    tokens = sum(len(result["tokens"]) for result in results[first])
    rows = [
        (name, f"{tokens / sum(times):.1f}", ratio(seconds, name, first))
        for name, times in seconds.items()
    ]
    print_table(["", "tokens/s", f"over {first}"], rows)


def main(folder: Path, prompts: int = 8, max_new_tokens: int = 128):
    run, threads = FinishedRun(folder), torch.get_num_threads()
    tests, model = [prompt for _, prompt in run.samples("test", prompts)], run.runtime.model
    print(run)

    def decoder(costs, threads):
        run.runtime.costs = costs
        ours = Ours(run, "hvd_tree", run.runtime.warm)

        def decode(prompt):
            torch.set_num_threads(threads)
            return ours(prompt, max_new_tokens)

        decode([1, 2, 3])
        return decode

    live, quiet = partial(LiveCosts, when_stale=lambda: None), measure_costs(model)
    with busy_process():
        busy = measure_costs(model)
        counts = {"one thread": 1, f"{threads} threads": threads}
        print("Beside a busy process")
        compare({name: decoder(live(quiet), it) for name, it in counts.items()}, tests[::2])
    print("On the quiet machine")
    costs = {"fresh costs": live(quiet), "busy costs": live(busy), "busy costs, uncorrected": busy}
    compare({name: decoder(it, threads) for name, it in costs.items()}, tests)


if __name__ == "__main__":
    typer.run(command()(main))
