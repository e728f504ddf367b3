"""Reads a head's tensors, under the names of the published layout."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from hvd.base.errors import HVDError
from hvd.targets.loading import loading

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def weight_file(name: str) -> Path:
    """Downloads it if need be."""
    with loading("drafter", name):
        for file in WEIGHT_FILES:
            if found := cached_file(name, file, _raise_exceptions_for_missing_entries=False):
                return Path(found)
    raise HVDError(f"The drafter {name} has no {' or '.join(WEIGHT_FILES)}; download it again.")


def read_tensors(name: str) -> dict[str, Tensor]:
    path = weight_file(name)
    with loading("drafter", name):
        if path.suffix == ".bin":
            # `weights_only` admits tensors and plain containers, and runs no code of the file's.
            tensors = torch.load(path, "cpu", weights_only=True)
        else:
            tensors = safetensors.torch.load_file(path)
        return {key.replace("layers.0.", "midlayer."): value for key, value in tensors.items()}
