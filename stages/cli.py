"""The `hvd-train` command, which DVC calls too."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from hvd.commands import command
from hvd.errors import HVDError
from hvd_train.config_file import read_config
from hvd_train.dry_run import print_dry_run
from hvd_train.preflight import preflight
from hvd_train.summary import print_summary

from . import drafter, evaluate, export, prompts, replay, traces, train
from .stage import run_stages

STAGES = [module.STAGE for module in (prompts, traces, drafter, replay, train, export, evaluate)]
STAGE_NAMES = [stage.name for stage in STAGES]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(no_args_is_help=True)
def main(
    config: Annotated[Path, typer.Option(help="A YAML file, or a packaged one such as demo.yaml.")],
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value ...")] = None,
    output: Annotated[
        Path | None, typer.Option(help="By default, artifacts/<config name>.")
    ] = None,
    stage: Annotated[
        str | None,
        typer.Option(help=f"Run stale earlier stages, then this one: {', '.join(STAGE_NAMES)}."),
    ] = None,
    prompts: Annotated[
        Path | None, typer.Option(help="A file or folder that replaces the config's workloads.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the setup, and estimate each stage's cost.")
    ] = False,
) -> None:
    """Train a payoff predictor, export it as a bundle, and measure what it gains."""
    with command():
        path = find_config(config)
        settings = read_config(path, overrides or (), prompts)
        output = output or Path("artifacts") / path.stem
        if stage is not None and stage not in STAGE_NAMES:
            raise HVDError(f"Unknown stage {stage!r}; use one of {', '.join(STAGE_NAMES)}.")
        last = STAGE_NAMES.index(stage or "evaluate")
        if dry_run:
            with suppress(HVDError):  # the preflight names the cause, and all others with it
                print_dry_run(settings)
        needs_prompts = dry_run or stage == "prompts" or not (output / "prompts").is_dir()
        preflight(settings, needs_prompts, stage not in ("prompts", "replay", "train"))
        if dry_run:
            return
        run_stages(STAGES[: last + 1], settings, output, stage)
        if STAGE_NAMES[last] == "evaluate":
            print_summary(output / "evaluate" / "metrics.json")


def find_config(name: Path) -> Path:
    if name.is_file():
        return name
    packaged = sorted(Path(str(files("hvd_stages.configs"))).glob("*.yaml"))
    for path in packaged:
        if str(name) in (path.name, path.stem):
            return path
    names = ", ".join(path.name for path in packaged)
    raise HVDError(f"There is no config {name}; give a YAML file's path, or one of {names}.")
