"""Says how a bundle's target would run on this machine, and why, without loading its weights."""

from typing import Any

import torch

from hvd.base.errors import HVDError, printable
from hvd.base.machine import describe_machine, pick_device
from hvd.bundle.manifest import TargetRecord
from hvd.native.int8_blocks import BLOCK
from hvd.native.processor import this_processor
from hvd.native.threads import native_threads
from hvd.targets.lean.int8 import check_model, check_quantize, has_whole_blocks
from hvd.targets.lean.linear import why_not_native
from hvd.targets.lean.model import is_supported
from hvd.targets.loading import DTYPES, empty_model, load_config


def describe_path(target: TargetRecord) -> str:
    """In the layout of a bundle's own facts."""
    try:
        device = pick_device()
        facts = {"Machine": _machine(device)}
        model = empty_model(load_config(target.model, target.revision))
        facts |= {"Pass": _pass(model, device, target.dtype), "int8": _int8(model)}
    except HVDError as error:
        facts = {"Pass": f"not known. {error}"}
    return "\n".join(printable(f"{name + ':':12}{fact}") for name, fact in facts.items())


def _machine(device: torch.device) -> str:
    name = describe_machine(device)["device"]
    return (
        f"{name} ({this_processor()}; threads: {native_threads()})"
        if device.type == "cpu"
        else name
    )


def _pass(model: Any, device: torch.device, dtype: str) -> str:
    if not is_supported(model):
        return (
            "the model's own, since HVD's is for unquantised Llama, Qwen2 and Qwen3 without windows"
        )
    if device.type != "cpu":
        return "HVD's, replayed as CUDA graphs"
    if cause := why_not_native(DTYPES.get(dtype, torch.float32)):
        return f"HVD's on torch's kernels, since {cause}"
    if not has_whole_blocks(model):
        return f"HVD's, partly in torch, since not all its widths are multiples of {BLOCK}"
    return f"HVD's native one, since the processor has {this_processor()}"


def _int8(model: Any) -> str:
    try:
        check_quantize("int8", torch.device("cpu"))
        check_model(model)
    except HVDError as error:
        return f"no: {str(error).partition(';')[0]}"
    return "yes, on the CPU, " + ("with VNNI" if this_processor().has_vnni else "without VNNI")
