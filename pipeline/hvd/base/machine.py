"""This machine: which device to use, what it is, and how much memory it has free."""

import os
import platform
import shutil
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from hvd.base.errors import HVDError, first_line
from hvd.base.host_memory import free_host_bytes


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if _has_cuda() else "cpu"
    try:
        device = torch.device(name)
        torch.ones(1, device=device)  # a kernel, which a build may lack for this card
    except (AssertionError, ImportError, RuntimeError) as error:
        raise HVDError(
            f"The device {name!r} is not available ({first_line(error)}); use the device cpu."
        ) from error
    return device


def _has_cuda() -> bool:
    """A run of hours must not fall to the CPU beside a card that torch cannot use."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if is_hidden or not (caught or _driver_lists_a_card()):
        return False
    cause = f"torch {torch.__version__} was built without CUDA"
    if caught:
        cause = " ".join(str(caught[0].message).split()).partition(" Please ")[0].rstrip(".")
    elif torch.version.cuda:
        cause = f"CUDA {torch.version.cuda} does not start"
    raise HVDError(
        f"There is an NVIDIA card, but torch cannot use it ({cause}); update the driver, install "
        "a torch that is built for its CUDA version, or name the device cpu."
    )


def _driver_lists_a_card() -> bool:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            return b"GPU " in subprocess.check_output([program, "-L"], timeout=20)
    return False


def describe_machine(device: torch.device) -> dict[str, Any]:
    named = getattr(torch.get_device_module(device), "get_device_name", None)
    name = named(device) if named else _processor()
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def free_bytes(device: torch.device, tidies: bool = True) -> int:
    """If it `tidies`, torch first gives back what it holds in reserve, and waits for the device."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return free_host_bytes()
    if tidies:
        module.empty_cache()
    return int(module.mem_get_info(device)[0])
