"""prompts/, traces/ -> replay/"""

from pathlib import Path

from hvd_train.candidates import write_candidates
from hvd_train.config import Config
from hvd_train.files import atomic_folder
from hvd_train.replay import write_replay

from .stage import Stage


def settings(config: Config) -> object:
    return [config.cache, config.replay, config.export.warm_cache]


def run(config: Config, output: Path) -> None:
    with atomic_folder(output / "replay") as folder:
        write_replay(config, output, folder)
        write_candidates(config, output, folder / "candidates")


STAGE = Stage("replay", ("prompts", "traces"), settings, run)
