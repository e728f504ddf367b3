"""A Lightning trainer that logs to CSV and wandb, and never asks or phones anyone."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
import wandb
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from hvd.base.errors import HVDError, first_line
from hvd_train.common.config import Config
from hvd_train.common.tracking import start_wandb
from hvd_train.common.workers import is_extra_process


class _Checkpoints(TorchCheckpointIO):
    """Lightning's own files take the first umask that the process had, and not a private run's.

    A checkpoint need not be written atomically, since it lies in a partial folder or file.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        data = io.BytesIO()  # torch would turn a full disk into a RuntimeError
        torch.save(checkpoint, data)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data.getbuffer())


@contextmanager
def make_trainer(
    config: Config, output: Path, folder: Path, job: str, options: Mapping[str, Any], logs: str = ""
) -> Iterator[lightning.Trainer]:
    """Logs go to `folder / logs`, and wandb's files to `output / "wandb"`."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    loggers: list[Logger] = [CSVLogger(folder, name=logs, version="")]
    if not is_extra_process() and (run := start_wandb(config, output, job)):
        loggers.append(WandbLogger(experiment=run))
    defaults = {
        "logger": loggers,
        "plugins": [_Checkpoints()],
        "default_root_dir": folder,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        **_placement(config.target.device),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        try:
            trainer = lightning.Trainer(**{**defaults, **options})
        except Exception as error:  # Lightning checks its arguments with several kinds
            raise HVDError(
                f"Lightning refuses the trainer's options ({first_line(error)}); correct them."
            ) from error
        try:
            yield trainer
        finally:
            wandb.finish()


def _placement(name: str) -> dict[str, Any]:
    if name == "auto":
        return {"accelerator": "cuda" if torch.cuda.is_available() else "cpu", "devices": 1}
    device = torch.device(name)
    return {"accelerator": device.type, "devices": [device.index] if device.index else 1}
