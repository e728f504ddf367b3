"""Reads and checks the files of a published drafter that is no transformers model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers.utils.hub import cached_file

from hvd.base.errors import HVDError
from hvd.targets.loading import loading

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
FORMAT_KEY, FORMAT_VERSION = "hvd_format_version", 1  # of the drafters that hvd-train writes

Shapes = dict[str, tuple[int, ...]]


def read_fields(name: str) -> dict[str, Any]:
    with loading("drafter", name):
        fields = {**json.loads(Path(str(cached_file(name, "config.json"))).read_bytes())}
        if fields.get(FORMAT_KEY, 0) > FORMAT_VERSION:
            raise HVDError(f"The drafter {name} has a newer format; upgrade hvd.")
    return fields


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
            return {**torch.load(path, "cpu", weights_only=True)}
        return safetensors.torch.load_file(path)


def check_shapes(label: str, shapes: Shapes, tensors: Mapping[str, Tensor]) -> None:
    """A tensor that is left over shows a part of the drafter that the config does not turn on."""
    for key, shape in shapes.items():
        if not isinstance(tensor := tensors.get(key), Tensor) or tensor.shape != shape:
            raise _damaged(label, f"{key} is missing or not of shape {list(shape)}")
    extra = tensors.keys() - shapes.keys() - {"d2t", "t2d"}
    if unused := sorted(key for key in extra if not key.endswith("rotary_emb.inv_freq")):
        raise HVDError(
            f"The {label} has the tensor {unused[0]}, for which its config.json gives no use; "
            "correct the config, or choose another drafter."
        )


def target_ids(label: str, tensors: Mapping[str, Tensor], drafted: int, vocabulary: int) -> Tensor:
    """The target's id for each of the `drafted` tokens that the drafter can write."""
    ids = torch.arange(drafted)
    if drafted != vocabulary:
        if "d2t" not in tensors or tensors["d2t"].shape != ids.shape:
            raise _damaged(label, "d2t is missing or of the wrong length")
        ids += tensors["d2t"].long()  # offsets, not ids
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise _damaged(label, "d2t points outside the vocabulary")
        if "t2d" in tensors and not torch.equal(tensors["t2d"].nonzero().flatten(), ids):
            raise _damaged(label, "d2t and t2d disagree")
    return ids


def placed(weights: Mapping[str, Tensor], embedding: Tensor) -> dict[str, Tensor]:
    """On the device and in the dtype of the target's embedding, which stands in for their own."""
    return {"embed_tokens": embedding} | {
        key: weight.to(embedding if weight.is_floating_point() else embedding.device)
        for key, weight in weights.items()
    }


def _damaged(label: str, cause: str) -> HVDError:
    return HVDError(f"The {label} is damaged ({cause}); download it again.")
