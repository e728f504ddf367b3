"""prompts/, traces/, replay/, export/ -> evaluate/"""

from pathlib import Path

from hvd_train.common.config import Config
from hvd_train.evaluate.timing import RECORD_VERSION
from hvd_train.evaluate.write import evaluate_bundle

from .stage import Stage


def settings(config: Config) -> object:
    return [config.target, config.evaluate, config.train.threshold, RECORD_VERSION]


def run(config: Config, output: Path) -> None:
    evaluate_bundle(config, output, output / "export")


STAGE = Stage("evaluate", ("prompts", "traces", "replay", "export"), settings, run)
