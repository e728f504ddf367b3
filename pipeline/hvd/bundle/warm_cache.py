"""A decoder's caches as one safetensors file, in the layout of a bundle's warm cache."""

from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy

from hvd.base.errors import HVDError, first_line
from hvd.base.files import atomic_file
from hvd.bundle.manifest import WarmCache
from hvd.targets.loading import tokenizer_fingerprint

FORMAT_VERSION = 1


def save_cache(path: str | Path, contents: WarmCache, vocabulary: int, tokenizer: Any) -> None:
    labels = {"hvd.format": "cache", "hvd.format_version": str(FORMAT_VERSION)}
    data = safetensors.numpy.save(contents.arrays(), labels | _identity(vocabulary, tokenizer))
    try:
        with atomic_file(Path(path), shared=True) as partial:
            partial.touch(0o600)  # it holds users' text
            partial.write_bytes(data)
    except (OSError, TypeError, ValueError) as error:
        raise HVDError(
            f"Cannot save the cache to {path} ({first_line(error)}); name a file."
        ) from error


def load_cache(path: str | Path, vocabulary: int, tokenizer: Any) -> WarmCache:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            labels = file.metadata() or {}
            _check(path, labels, _identity(vocabulary, tokenizer))
            return WarmCache.from_arrays(file.get_tensors(), vocabulary)
    except HVDError:
        raise
    except (LookupError, OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise HVDError(
            f"Cannot read the cache {path} ({first_line(error)}); give a file from save_cache."
        ) from error


def _identity(vocabulary: int, tokenizer: Any) -> dict[str, str]:
    named = {} if tokenizer is None else {"tokenizer": tokenizer_fingerprint(tokenizer)}
    return {"vocabulary": str(vocabulary), **named}


def _check(path: str | Path, labels: dict[str, str], identity: dict[str, str]) -> None:
    if labels.get("hvd.format") != "cache":
        raise ValueError("it is not a saved cache")
    if (version := int(labels["hvd.format_version"])) > FORMAT_VERSION:
        raise HVDError(
            f"The cache {path} has the newer format {version}, and this HVD reads up to "
            f"{FORMAT_VERSION}; upgrade hvd."
        )
    if any(labels.get(key, ours) != ours for key, ours in identity.items()):
        raise HVDError(f"The cache {path} was saved for another tokenizer; use that model.")
