"""Times replay and training on one million and on ten million synthetic states.

python benchmarks/scale.py

Each stage runs as `hvd-train` in a process of its own, so its time includes starting up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import typer

from hvd.targets.loading import load_tokenizer
from interleaving import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESPONSE_WORDS = 500


def exchanges():
    """Responses mix random words, stock phrases and copies of their prompt. A word is a token."""
    vocabulary = sorted(load_tokenizer(MODEL).get_vocab())
    words = np.array(
        [t[1:] for t in vocabulary if t[0] == "Ġ" and t[1:].isascii() and t[1:].isalpha()]
    )
    rng = np.random.default_rng(0)

    def fresh(count):
        return words[rng.zipf(1.2, count) * 7919 % len(words)].tolist()

    phrases = [fresh(rng.integers(4, 30)) for _ in range(5000)]
    while True:
        prompt, response = fresh(100), []
        while len(response) < RESPONSE_WORDS:
            start = rng.integers(90)
            copied = prompt[start : start + rng.integers(3, 30)]
            response += (fresh(8), phrases[rng.integers(5000)], copied)[rng.integers(3)]
        yield " ".join(prompt), " ".join(response[:RESPONSE_WORDS])


def write_logs(path, states):
    with path.open("w") as file:
        for prompt, response in islice(exchanges(), states // RESPONSE_WORDS):
            file.write(json.dumps({"prompt": prompt, "response": response}) + "\n")


def hvd_train(*arguments):
    """Seconds, and peak memory in GB."""
    command = [Path(sys.executable).with_name("hvd-train"), *arguments]
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise typer.Exit(1)
    return time.perf_counter() - started, usage.ru_maxrss / 2**20


def run_stage(folder, stage, epochs):
    places = "--prompts", folder / "logs.jsonl", "--output", folder / "out"
    settings = "traces.source=logged", f"train.epochs={epochs}"
    return hvd_train("--config", "demo.yaml", *places, "--stage", stage, *settings)


def main(states: int = 1_000_000, epochs: int = 20):
    rows, totals = [], []
    for size in (states, 10 * states):
        with tempfile.TemporaryDirectory() as name:
            write_logs(Path(name) / "logs.jsonl", size)
            costs = {s: run_stage(Path(name), s, epochs) for s in ("traces", "replay", "train")}
        rows += [(f"{size:,}", stage, f"{s:.1f}", f"{gb:.2f}") for stage, (s, gb) in costs.items()]
        totals.append(costs["replay"][0] + costs["train"][0])
    print_table(["states", "stage", "seconds", "peak GB"], rows)
    print(
        f"Replay and training take {totals[1] / totals[0]:.1f} times as long at ten times the size."
    )


if __name__ == "__main__":
    typer.run(main)
