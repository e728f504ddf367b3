"""prompts/, traces/ -> drafter/, if the config has `drafter.train`"""

from pathlib import Path

from hvd.base.files import digest
from hvd.base.source_code import code_digest
from hvd_train.common.config import Config
from hvd_train.common.files import INTERNAL
from hvd_train.common.stage_folder import StageFolder

from .stage import Stage


def settings(config: Config) -> object:
    return [config.drafter.train, config.drafter.target_layers]


def run(config: Config, output: Path, folder: Path) -> None:
    from hvd_train.training.drafters.train import train_drafter  # Lightning is slow to import

    inputs = [StageFolder(output, name).digest for name in STAGE.reads]
    key = digest([code_digest(__name__), settings(config), inputs])[:16]
    train_drafter(config, output, folder, output / INTERNAL / f"drafter-{key}.ckpt")
    for finished_or_stale in (output / INTERNAL).glob(f"drafter-{'[0-9a-f]' * 16}.ckpt"):
        finished_or_stale.unlink()


STAGE = Stage(
    __name__, ("prompts", "traces"), settings, run, is_wanted=lambda it: bool(it.drafter.train)
)
