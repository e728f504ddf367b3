"""prompts/, replay/, export/, evaluate/ -> report/"""

from pathlib import Path

from hvd_train.common.config import Config
from hvd_train.common.files import atomic_folder
from hvd_train.report.other_runs import read_other_runs

from .stage import Stage


def settings(config: Config) -> object:
    return [config.report, config.train, read_other_runs(config.report.compare)]


def run(config: Config, output: Path, bundle: Path | None = None) -> None:
    from hvd_train.report.write import write_report  # matplotlib takes a second to import

    with atomic_folder(output / "report") as folder:
        write_report(config, output, bundle or output / "export", folder)


STAGE = Stage("report", ("prompts", "replay", "export", "evaluate"), settings, run)
