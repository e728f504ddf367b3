"""Writes a file whole or not at all, and makes digests."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import to_jsonable_python


@contextmanager
def atomic_file(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` only if all goes well.

    If `shared`, others may be writing it too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_name(path)
    if shared:
        partial = partial.with_suffix(f".{os.getpid()}-{threading.get_ident()}.partial")
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """Of anything that pydantic can turn into JSON."""
    return hashlib.sha256(json.dumps(to_jsonable_python(value)).encode()).hexdigest()


def cache_folder() -> Path:
    """For what HVD can make again: compiled kernels and measured costs."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvd"
