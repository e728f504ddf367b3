"""prompts/, traces/ -> drafter/, if the config has `drafter.train`"""

from pathlib import Path

from hvd_train.common.config import Config
from hvd_train.common.files import atomic_folder, digest, folder_digest

from .stage import STATE, Stage


def settings(config: Config) -> object:
    return [config.drafter.train, config.drafter.target_layers]


def run(config: Config, output: Path) -> None:
    from hvd_train.training.eagle3.train import train_head  # Lightning takes seconds to import

    inputs = [settings(config), *(folder_digest(output / name) for name in STAGE.reads)]
    checkpoint = output / STATE / f"drafter-{digest(inputs)[:16]}.ckpt"
    with atomic_folder(output / "drafter") as folder:
        train_head(config, output, folder, checkpoint)
    for finished_or_stale in (output / STATE).glob("drafter-*.ckpt"):
        finished_or_stale.unlink()


STAGE = Stage(
    "drafter", ("prompts", "traces"), settings, run, lambda config: config.drafter.train is not None
)
