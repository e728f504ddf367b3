"""Races the builtin server in int8 against llama-server at Q8_0, over HTTP, on agent traffic.

python benchmarks/server_race.py artifacts/llama_race/SmolLM2-360M-Instruct \\
    data/tau_bench_airline/trajectories.jsonl

The run is one that llama_race.py has made.
"""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from agent_traffic import ask, opening, read_sessions
from finished_run import FinishedRun
from http_server import hvd_server
from hvd.base.commands import command
from interleaving import interleave, print_table, ratio
from llama_race import settings
from llama_tools import LlamaCpp

CLIENTS = (1, 4)
CONTEXT = 8192


@contextmanager
def llama_client(llama, weights, flags, first_call, saved):
    """Each client has its own slot, which starts with the system prompt already read."""
    slots, name = max(CLIENTS), f"attention-{flags[1]}"
    options = ["-np", slots, "-c", slots * CONTEXT, "--slot-save-path", saved, *flags]
    with llama.serving(weights, options) as (http, _):
        if not Path(saved, name).exists():
            ask(http, first_call, 1, id_slot=0)
            http.post("/slots/0?action=save", json={"filename": name}).raise_for_status()
        for slot in range(slots):
            http.post(f"/slots/{slot}?action=restore", json={"filename": name}).raise_for_status()
        yield lambda slot, *call: ask(http, *call, id_slot=slot, samplers=["top_k"], top_k=1)


def converse(client, most, sessions):
    """All sessions at once. Each sends its next call as soon as it has its answer."""

    def follow(slot):
        return [client(slot, messages, most) for messages in sessions[slot]]

    with ThreadPoolExecutor(len(sessions)) as threads:
        return [
            timing for timings in threads.map(follow, range(len(sessions))) for timing in timings
        ]


def tokens(timings, kind="completion_tokens"):
    return sum(timing.usage[kind] for timing in timings)


def tune(start, options, sessions, most):
    """The fastest setting for each number of clients, with the faster attention kernel."""
    found = {}

    def speeds(name, flags):
        with start(flags) as client:
            for clients, some in zip(CLIENTS, (sessions[:1], sessions[1:]), strict=True):
                seconds, results = interleave({name: partial(converse, client, most)}, [some])
                found[name, clients] = tokens(results[name][0]) / seconds[name][0], flags
        return found[name, 1][0]

    switch = max(("on", "off"), key=lambda it: speeds(f"plain, attention {it}", ["-fa", it]))
    for name in options.keys() - {"plain"}:
        speeds(name, ["-fa", switch, *options[name]])
    names = list(dict.fromkeys(name for name, _ in found))
    rows = ([name, *(f"{found[name, it][0]:.1f}" for it in CLIENTS)] for name in names)
    print_table(["tokens/s on validation", *map(str, CLIENTS)], rows)
    best = {clients: max(names, key=lambda name: found[name, clients][0]) for clients in CLIENTS}
    return {clients: (name, found[name, clients][1]) for clients, name in best.items()}


def print_race(clients, seconds, results):
    rows, per_token = [], {}
    for name, rounds in results.items():
        calls = [timing for timings in rounds for timing in timings]
        per_token[name] = [
            it / tokens(some) for it, some in zip(seconds[name], rounds, strict=True)
        ]
        decoding = sum(call.seconds - call.first_token for call in calls)
        cached = sum(call.usage["prompt_tokens_details"]["cached_tokens"] for call in calls)
        rows.append(
            [
                name,
                f"{tokens(calls) / sum(seconds[name]):.1f}",
                f"{statistics.median(call.first_token for call in calls):.2f}",
                f"{(tokens(calls) - len(calls)) / decoding:.1f}",
                *(tokens(calls, "prompt_tokens"), cached, tokens(calls)),
            ]
        )
    titles = [
        "tokens/s",
        "first token, s",
        "a client's tokens/s after it",
        "prompt",
        "cached",
        "output",
    ]
    print_table([f"{clients} clients, {len(calls)} calls", *titles], rows)
    print("By round:", ratio(per_token, *results))


def main(
    folder: Path,
    traffic: Path,
    turns: int = 5,
    rounds: tuple[int, int] = typer.Option((6, 3), help="For one client, and for four."),
    setting: Annotated[list[str] | None, typer.Option(help="Tune among these only.")] = None,
    max_new_tokens: int = 128,
):
    llama, sessions = LlamaCpp(folder.parent), read_sessions(traffic, turns)
    weights, first_call = llama.weights(FinishedRun(folder).name, "Q8_0"), opening(sessions[0])
    options = settings(folder / "lookup_cache.bin")
    options = {name: options[name] for name in setting or options}
    validation, tests = [session[:3] for session in sessions[:5]], iter(sessions[5:])
    with tempfile.TemporaryDirectory() as saved:
        start = partial(llama_client, llama, weights, first_call=first_call, saved=saved)
        best = tune(start, options, validation, max_new_tokens)
        for clients, count in zip(CLIENTS, rounds, strict=True):
            name, flags = best[clients]
            with start(flags) as theirs, hvd_server(folder) as (http, _):
                ask(http, first_call, 1)
                both = {
                    "HVD": lambda slot, *call: ask(http, *call),
                    f"llama-server, {name}": theirs,
                }
                contenders = {
                    key: partial(converse, it, max_new_tokens) for key, it in both.items()
                }
                cases = [[next(tests) for _ in range(clients)] for _ in range(count)]
                print_race(clients, *interleave(contenders, cases))


if __name__ == "__main__":
    typer.run(command()(main))
