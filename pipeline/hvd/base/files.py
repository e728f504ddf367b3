"""Writes a file whole or not at all."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
