"""prompts/, traces/, drafter/, text_model/ -> replay/"""

from pathlib import Path

from hvd_train.common.config import Config
from hvd_train.common.target import model_identity
from hvd_train.replay.candidates import write_candidates
from hvd_train.replay.offers import runs_drafter
from hvd_train.replay.states import write_replay

from .stage import Stage


def settings(config: Config) -> object:
    name = config.drafter.model
    drafter = runs_drafter(config) and [config.drafter, name and model_identity(name)]
    return [config.cache, config.replay, config.export.warm_cache, drafter]


def run(config: Config, output: Path, folder: Path) -> None:
    write_replay(config, output, folder)
    write_candidates(config, output, folder / "candidates")


STAGE = Stage(__name__, ("prompts", "traces", "drafter", "text_model"), settings, run)
