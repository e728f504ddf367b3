"""Times a next turn while four conversations alternate, and watches memory over many requests.

python benchmarks/server_load.py artifacts/llama_race/SmolLM2-360M-Instruct \\
    data/tau_bench_airline/trajectories.jsonl
"""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product
from pathlib import Path

import psutil
import typer

from agent_traffic import ask, opening, read_sessions
from http_server import hvd_server
from hvd.base.commands import command
from interleaving import print_table, ratio

CONVERSATIONS, TURNS, CLIENTS = 4, 5, 16


def print_alternation(http, sessions):
    """Each order has its own API key, and so its own caches. The two take turns."""
    calls = list(product(range(CONVERSATIONS), range(TURNS)))
    orders = {"alone": calls, "alternating": sorted(calls, key=lambda call: call[1])}
    times = {name: {} for name in orders}
    for name in orders:
        ask(http, opening(sessions[0]), 1, key=name)
    for pair in zip(*orders.values(), strict=True):
        for name, (session, turn) in zip(orders, pair, strict=True):
            times[name][session, turn] = ask(http, sessions[session][turn], 16, name).first_token
    later = {name: [its[call] for call in calls if call[1]] for name, its in times.items()}
    rows = [(name, f"{statistics.median(its):.3f}") for name, its in later.items()]
    print_table([f"{len(later['alone'])} next turns", "first token, s"], rows)
    print("Alternating takes", ratio(later, "alone", "alternating"))


def short_request(http, number):
    """Random tokens. Half of the requests sample, and a third hang up at their first chunk."""
    rng = random.Random(number)
    body = {
        "prompt": rng.choices(range(1000), k=rng.randint(1, 8)),
        "max_tokens": rng.randint(1, 6),
    }
    body |= {"temperature": number % 2, "stream": number % 3 > 0}
    with http.stream("POST", "/v1/completions", json=body) as response:
        list(islice(response.raise_for_status().iter_lines(), 1 if number % 3 == 2 else None))


def print_memory(http, process, requests):
    rows, batch = [], requests // 5
    with ThreadPoolExecutor(CLIENTS) as clients:
        for done in range(0, requests, batch):
            list(clients.map(short_request, [http] * batch, range(done, done + batch)))
            short_request(http, 0)  # by whose end, those that hung up have been seen to
            counters = dict(line.rsplit(" ", 1) for line in http.get("/metrics").text.splitlines())
            memory = psutil.Process(process.pid).memory_info()
            # A mapped embedding comes into memory page by page, as its tokens are first used.
            sizes = (f"{it / 1e6:.0f}" for it in (memory.rss - memory.shared, memory.shared))
            rows.append((done + batch, *sizes, counters["hvd_open_requests"]))
    print_table(["requests", "own memory, MB", "mapped files, MB", "open"], rows)


def main(folder: Path, traffic: Path, requests: int = 5000):
    with hvd_server(folder, "--api-key", "alone", "alternating") as (http, _):
        print_alternation(http, read_sessions(traffic, TURNS))
    with hvd_server(folder) as (http, process):
        print_memory(http, process, requests)


if __name__ == "__main__":
    typer.run(command()(main))
