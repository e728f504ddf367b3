"""Prints an evaluation's metrics as tables."""

import json
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_COLUMNS = {
    "threshold": ("tau", "{:g}"),
    "speedup": ("speed-up", "{:.2f}x"),
    "tokens_per_s": ("tokens/s", "{:.1f}"),
    "cycles_per_1k": ("cycles/1K", "{:.0f}"),
    "ms_per_cycle": ("ms/cycle", "{:.1f}"),
    "mean_accepted": ("accepted", "{:.2f}"),
    "cache_token_share": ("cache tokens", "{:.0%}"),
    "identical_to_greedy": ("identical", "{:.0%}"),
}


def print_summary(path: Path) -> None:
    metrics = json.loads(path.read_bytes())
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, 112)
    target, quality = metrics["target"], metrics["predictor"]
    prompts = f"{metrics['prompts']} {'synthetic ' if metrics['synthetic'] else ''}test prompts"
    if metrics["estimate"]:
        console.print(f"\nESTIMATE, from replaying {prompts} for {target['model']}")
    else:
        where = metrics["machine"]["device"]
        console.print(f"\n{target['model']} in {target['dtype']} on {where}, {prompts}")
    console.print(_methods_table(metrics["methods"]))
    if len(metrics["workloads"]) > 1:
        console.print(_workloads_table(metrics))
    for assumption in metrics.get("assumptions", ()):
        console.print(assumption)
    console.print(
        f"Predictor, for {quality['threshold']:g} or more accepted tokens: precision "
        f"{quality['precision']:.2f}, recall {quality['recall']:.2f}, average precision "
        f"{quality['average_precision']:.3f} (suffix score: "
        f"{quality['suffix_score_average_precision']:.3f})",
        soft_wrap=True,
    )
    console.print(f"All figures: {path}", soft_wrap=True)


def _methods_table(methods: dict[str, dict[str, Any]]) -> Table:
    keys = [key for key in _COLUMNS if methods["hvd"][key] is not None]
    table = plain_table("method", [_COLUMNS[key][0] for key in keys])
    for name, row in methods.items():
        cells = ("" if row[key] is None else _COLUMNS[key][1].format(row[key]) for key in keys)
        table.add_row(name, *cells)
    return table


def _workloads_table(metrics: dict[str, Any]) -> Table:
    methods = [name for name in metrics["methods"] if name != "greedy"]
    table = plain_table("speed-up by workload", ["prompts", *methods])
    for name, workload in metrics["workloads"].items():
        speedups = (f"{workload['methods'][method]['speedup']:.2f}x" for method in methods)
        table.add_row(Text(name), str(workload["prompts"]), *speedups)
    return table


def plain_table(first: str, others: list[str]) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD)
    for title in others:
        table.add_column(title, justify="right")
    return table
