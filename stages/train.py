"""replay/ -> train/"""

from pathlib import Path

from hvd.base.files import partial_name
from hvd_train.common.config import Config
from hvd_train.common.files import atomic_folder

from .stage import Stage


def run(config: Config, output: Path) -> None:
    with atomic_folder(output / "train"):
        join(config, output)


def join(config: Config, output: Path) -> None:
    from hvd_train.training.predictors import train_predictor  # Lightning takes seconds to import

    train_predictor(config, output, partial_name(output / "train"))


STAGE = Stage("train", ("replay",), lambda config: config.train, run)
