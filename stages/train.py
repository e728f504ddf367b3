"""replay/ -> train/"""

from pathlib import Path

from hvd_train.common.config import Config

from .stage import Stage


def run(config: Config, output: Path, folder: Path) -> None:
    from hvd_train.training.predictors import train_predictor  # Lightning takes seconds to import

    train_predictor(config, output, folder)


STAGE = Stage(__name__, ("replay",), lambda config: config.train, run)
