"""Makes the report's tables, and hands them to the page, to DVC and to wandb."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import polars as pl
import yaml

from hvd.bundle.predictor import Predictor
from hvd_train.common.config import Config
from hvd_train.common.files import write_json
from hvd_train.common.tracking import start_wandb
from hvd_train.evaluate.estimate import wording
from hvd_train.evaluate.summary import remarks
from hvd_train.report import charts, columns, payoff, speed, texts
from hvd_train.report.ablation import ablation
from hvd_train.report.run import Run

# The tables that dvc.yaml declares as plots, with their axes.
PLOTS = {
    "methods": ("method", "speedup"),
    "thresholds": ("recall", "precision"),
    "calibration": ("predicted", "accepted"),
}

# DVC shows every figure of its metrics file in one row, which must fit a terminal.
_COMPARED = ("speedup", "speedup_p10", "cycles_per_1k", "precision", "recall")

Tables = dict[str, pl.DataFrame]


def write_report(config: Config, output: Path, folder: Path, bundle: Path | None = None) -> None:
    run = Run(config, output, Predictor.load(bundle or output / "export"))
    headline, tables = speed.headline(run), _tables(run)
    write_json(folder / "metrics.json", headline)
    compared = yaml.safe_dump({key: round(headline[key], 3) for key in _COMPARED})
    (folder / "summary.yaml").write_text(f"# format_version: 1\n{compared}")
    for name, table in tables.items():
        table.write_csv(folder / f"{name}.csv", float_precision=4)
    (folder / "index.html").write_text(_page(run, headline, tables), "utf-8")
    _log_to_wandb(run, headline, tables)


def _tables(run: Run) -> Tables:
    drafts, threshold = payoff.scored_drafts(run), run.metrics["predictor"]["threshold"]
    tables = {
        "methods": speed.methods(run),
        "workloads": speed.workloads(run),
        "structure": texts.structure(run),
        "distribution": payoff.distribution(drafts, threshold),
        "selection": payoff.by_workload(drafts, threshold),
        "thresholds": payoff.thresholds(drafts, threshold),
        "calibration": payoff.calibration(drafts),
        "ablation": ablation(run),
        "sources": speed.sources(run),
        "template": speed.template(run),
        "runs": speed.side_by_side(run),
    }
    return {name: table for name, table in tables.items() if table is not None}


def _page(run: Run, headline: dict[str, Any], tables: Tables) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    bundle = str(run.predictor.bundle.folder)
    is_disturbed = headline["timings_reliable"] is False
    return template.render(
        headline=headline,
        is_disturbed=is_disturbed,
        remarks=remarks(run.metrics),
        wording=wording,
        metrics=run.metrics,
        tables=tables,
        by_workload=tables["workloads"].pivot(
            "method",
            index=["workload", "prompts"],
            values="mean_tokens" if is_disturbed else "speedup",
        ),
        structure=tables["structure"].group_by("workload", maintain_order=True).mean(),
        samples=texts.samples(run),
        bundle={"python": repr(bundle), "shell": shlex.quote(bundle)},
        charts=charts,
        columns=columns,
    )


def _log_to_wandb(run: Run, headline: dict[str, Any], tables: Tables) -> None:
    """Figures only. The page holds users' text, so it stays here."""
    if not (tracked := start_wandb(run.config, run.output, "report")):
        return
    import wandb

    with tracked:
        logged = {
            name: wandb.Table(columns=list(table.columns), data=list(map(list, table.rows())))
            for name, table in tables.items()
        }
        plots = {
            f"{name}_plot": (wandb.plot.bar if x == "method" else wandb.plot.line)(
                logged[name], x, y, title=name
            )
            for name, (x, y) in PLOTS.items()
        }
        tracked.log({**headline, **logged, **plots})
