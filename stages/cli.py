"""The `hvd-train` command, which DVC calls too."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from hvd.base.commands import command
from hvd.base.errors import HVDError
from hvd.bundle.manifest import Bundle
from hvd_train.common.config import Config
from hvd_train.common.config_file import build_config, read_sections
from hvd_train.common.workers import is_extra_process
from hvd_train.evaluate.summary import print_summary
from hvd_train.preflight.checks import preflight
from hvd_train.preflight.dry_run import print_dry_run
from hvd_train.report.other_runs import read_other_runs

from . import drafter, evaluate, export, prompts, replay, report, traces, train
from .drift import bundle_sections, drift_stages
from .stage import Stage, run_stages

STAGES = [
    module.STAGE for module in (prompts, traces, drafter, replay, train, export, evaluate, report)
]
STAGE_NAMES = [stage.name for stage in STAGES]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(no_args_is_help=True)
def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="section.key=value ...")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file, or a packaged one such as demo.yaml.")
    ] = None,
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
    evaluate: Annotated[
        Path | None, typer.Option(help="Train nothing: score this bundle on the prompts.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the setup, and estimate each stage's cost.")
    ] = False,
) -> None:
    """Train a payoff predictor, export it as a bundle, and measure what it gains."""
    with command():
        bundle = Bundle(evaluate) if evaluate else None
        if config:
            sections, name = read_sections(find_config(config)), config.stem
        elif bundle and prompts:
            sections, name = bundle_sections(bundle), prompts.absolute().stem
        else:
            raise HVDError("Give --config, such as demo.yaml, or --evaluate with --prompts.")
        settings = build_config(sections, overrides or (), prompts)
        output = output or Path("artifacts") / (f"evaluate-{name}" if bundle else name)

        if is_extra_process():
            train.join(settings, output)
        elif dry_run:
            with suppress(HVDError):  # the preflight names the cause, and all others with it
                print_dry_run(settings)
            preflight(settings, needs_hub_data=True, needs_weights=True)
        else:
            _run(
                drift_stages(bundle, settings, output) if bundle else STAGES,
                settings,
                output,
                stage,
            )


def _run(stages: list[Stage], config: Config, output: Path, last: str | None) -> None:
    names = [stage.name for stage in stages]
    if last is not None and last not in names:
        raise HVDError(f"Unknown stage {last!r}; use one of {', '.join(names)}.")
    if last in (None, "report"):
        read_other_runs(config.report.compare)  # a wrong path must not show only at the end
    preflight(
        config,
        needs_hub_data=last == "prompts" or not (output / "prompts").is_dir(),
        needs_weights=last not in ("prompts", "replay", "train", "report"),
    )
    run_stages(stages[: names.index(last or names[-1]) + 1], config, output, last)
    if last in (None, "evaluate"):
        print_summary(output / "evaluate" / "metrics.json")
    if last in (None, "report"):
        print(f"Report: {output / 'report' / 'index.html'}")


def find_config(name: Path) -> Path:
    if name.is_file():
        return name
    packaged = sorted(Path(str(files("hvd_stages.configs"))).glob("*.yaml"))
    for path in packaged:
        if str(name) in (path.name, path.stem):
            return path
    names = ", ".join(path.name for path in packaged)
    raise HVDError(f"There is no config {name}; give a YAML file's path, or one of {names}.")
