"""Times `hvd-train --estimate` on synthetic logs of 10 MB, 100 MB and 1 GB.

python benchmarks/estimate_scale.py --turns 20

A row is one call of OpenAI's chat API, with its whole history and no session id. With one turn a
session, nearly all of a log is output, which is the costliest kind.
"""

import json
import tempfile
from pathlib import Path

import typer

from interleaving import print_table
from scale import MODEL, exchanges, hvd_train


def write_calls(path, megabytes, turns):
    messages = []
    with path.open("w") as file:
        for number, (prompt, response) in enumerate(exchanges()):
            messages = [*(messages if number % turns else ()), {"role": "user", "content": prompt}]
            answer = {"role": "assistant", "content": response}
            reply = {"created": 1_750_000_000 + number, "choices": [{"message": answer}]}
            file.write(json.dumps({"request": {"messages": messages}, "response": reply}) + "\n")
            messages.append(answer)
            if file.tell() >= megabytes * 1e6:
                break
    return number + 1


def main(turns: int = 20, megabytes: str = "10,100,1000"):
    rows = []
    for size in map(int, megabytes.split(",")):
        with tempfile.TemporaryDirectory() as name:
            logs, output = Path(name) / "logs.jsonl", Path(name) / "out"
            calls = write_calls(logs, size, turns)
            seconds, peak = hvd_train(
                "--estimate", logs, "--output", output, f"target.model={MODEL}"
            )
        rows.append([size, f"{calls:,}", f"{seconds:.0f}", f"{peak:.2f}"])
    print_table(["MB", "calls", "seconds", "peak GB"], rows)


if __name__ == "__main__":
    typer.run(main)
