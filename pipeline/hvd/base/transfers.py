"""Copies between the host and a device, with as few waits for the device as can be."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(numbers: Any, device: torch.device) -> Tensor:
    """Without waiting for the device, as a plain copy would."""
    return torch.tensor(numbers).to(device, non_blocking=True)


def to_host(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    """With one wait for them all. Each is of a type that numpy has, of four bytes or eight."""
    if all(tensor.is_cpu for tensor in tensors):
        return [tensor.numpy() for tensor in tensors]
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    words = [tensor.to(device).flatten().contiguous().view(torch.int32) for tensor in tensors]
    parts = torch.cat(words).cpu().split([len(each) for each in words])
    return [
        part.clone().view(tensor.dtype).view(tensor.shape).numpy()
        for part, tensor in zip(parts, tensors, strict=True)
    ]
