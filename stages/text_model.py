"""prompts/, traces/ -> text_model/"""

from pathlib import Path

from hvd_train.common.config import Config
from hvd_train.replay.text_models import wants_text_model

from .stage import Stage


def settings(config: Config) -> object:
    return [config.text_model, config.cache.max_depth, config.replay.candidate_tokens]


def run(config: Config, output: Path, folder: Path) -> None:
    from hvd_train.training.text_model import train_text_model  # Lightning is slow to import

    train_text_model(config, output, folder)


STAGE = Stage(__name__, ("prompts", "traces"), settings, run, is_wanted=wants_text_model)
