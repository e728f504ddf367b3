"""Starts a wandb run that never asks for a key, and is offline unless the user says otherwise."""

import netrc
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvd_train.common.config import Config
from hvd_train.common.progress import note


def start_wandb(config: Config, output: Path, job: str) -> Any:
    """Its files go to `output / "wandb"`. None if it is disabled."""
    if (mode := _wandb_mode(config)) == "disabled":
        return None
    import wandb  # takes a second

    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True)
    project = os.environ.get("WANDB_PROJECT", "hvd")
    return wandb.init(project=project, dir=output, job_type=job, mode=mode, settings=settings)


def _wandb_mode(config: Config) -> Any:
    mode = config.train.wandb or os.environ.get("WANDB_MODE") or "offline"
    if mode not in ("offline", "disabled") and not _has_wandb_key():
        note("wandb has no API key, so it logs offline; run `wandb login` to log online.")
        return "offline"
    return mode


def _has_wandb_key() -> bool:
    with suppress(OSError, netrc.NetrcParseError):
        if any("wandb" in host for host in netrc.netrc(os.environ.get("NETRC")).hosts):
            return True
    return bool(os.environ.get("WANDB_API_KEY"))
