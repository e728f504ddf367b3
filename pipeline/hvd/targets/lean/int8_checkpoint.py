"""Reads a checkpoint into int8 one tensor at a time, and keeps the packed weights between runs."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from hvd.base.errors import HVDError
from hvd.base.files import atomic_file, cache_folder, digest
from hvd.base.source_code import code_digest
from hvd.native.compact import Int8Linear
from hvd.targets.lean.int8 import EMBEDDING, quantized_model

_TIED = (EMBEDDING, "lm_head.weight")


def load_int8(empty: Any, name: str, revision: str | None) -> Any:
    files = _weight_files(name, revision)
    stats = {str(file): file.stat() for file in sorted({*files.values()})}
    stamps = [(file, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for file, it in stats.items()]
    # One folder for each model, so that new weights or code replace what is stale.
    model_id = str(Path(name).resolve()) if Path(name).is_dir() else name
    folder = cache_folder() / "int8" / digest(model_id)[:16]
    fill = partial(_fill, folder, digest([stamps, code_digest(Int8Linear.__module__)]))
    model = quantized_model(empty, partial(_read, files, empty.config.tie_word_embeddings), fill)
    settings = partial(
        transformers.GenerationConfig.from_pretrained, name, revision=revision or "main"
    )
    try:
        model.generation_config = settings()
    except OSError:  # older checkpoints have them in the model's config
        model.generation_config = settings(CONFIG_NAME, _from_model_config=True)
    return model


def _weight_files(name: str, revision: str | None) -> dict[str, Path]:
    """By the names of the tensors."""
    find = partial(cached_file, name, revision=revision)
    if single := find(SAFE_WEIGHTS_NAME, _raise_exceptions_for_missing_entries=False):
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), Path(single))
    if index := find(SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
        shards = json.loads(Path(index).read_bytes())["weight_map"]
        paths = {shard: Path(str(find(shard))) for shard in set(shards.values())}
        return {key: paths[shard] for key, shard in shards.items()}
    raise HVDError(f"int8 reads safetensors, and {name} has none; save the model in that format.")


def _read(files: dict[str, Path], is_tied: bool, wanted: str) -> Tensor:
    """The file is mapped anew each time, so only what is kept and used stays in memory."""
    names = [wanted, *(_TIED if is_tied and wanted in _TIED else ())]
    names += [name.removeprefix("model.") for name in names]  # as a model without a head saves them
    if not (key := next((name for name in names if name in files), None)):
        raise ValueError(f"it lacks {wanted}")
    with safe_open(files[key], "pt") as file:
        tensor: Tensor = file.get_tensor(key)
        return tensor if wanted in _TIED else tensor.clone()


def _fill(
    folder: Path, source: str, name: str, layer: Int8Linear, pack: Callable[[], None]
) -> None:
    """A file holds the panels, and then a checksum of them and of what they were made from."""
    path, panels = folder / name, layer.panels.numpy()

    def checksum() -> bytes:
        hashed = hashlib.sha256(f"{source}{panels.shape}".encode())
        hashed.update(panels.data)
        return hashed.digest()

    with suppress(OSError), path.open("rb") as file:
        if file.readinto(panels.data) == panels.nbytes and file.read() == checksum():
            return
    pack()
    with suppress(OSError), atomic_file(path, shared=True) as part, part.open("wb") as written:
        written.writelines([panels.data, checksum()])
