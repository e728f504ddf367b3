"""replay/ -> train/"""

from pathlib import Path

from hvd_train.config import Config
from hvd_train.files import atomic_folder

from .stage import Stage


def run(config: Config, output: Path) -> None:
    from hvd_train.train import train_predictor  # Lightning takes seconds to import

    with atomic_folder(output / "train") as folder:
        train_predictor(config, output, folder)


STAGE = Stage("train", ("replay",), lambda config: config.train, run)
