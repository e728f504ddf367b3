"""Atomic folders, and digests. Work in progress has a name that starts with a dot."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import to_jsonable_python

from hvd.base.files import atomic_file, digest, file_digest, flush, partial_name

INTERNAL = ".hvd"  # in the output folder: stamps, the lock and retired traces


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Like `atomic_file`. The old folder stays until the new one is whole."""
    partial, old = partial_name(path), _set_aside(path)
    recover_folder(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in files_in(partial):
            flush(file)
        if path.exists():
            path.rename(old)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        recover_folder(path)


def recover_folder(path: Path) -> None:
    """Tidy up after a process that died between the two renames of `atomic_folder`."""
    old = _set_aside(path)
    if old.exists() and not path.exists():
        old.rename(path)
    shutil.rmtree(old, ignore_errors=True)


def _set_aside(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def write_json(path: Path, value: object) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(to_jsonable_python(value), indent=2) + "\n")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


def folder_digest(folder: Path) -> str:
    return digest([(str(file.relative_to(folder)), file_digest(file)) for file in files_in(folder)])


def unit_hash(*parts: object) -> float:
    """A stable number in [0, 1)."""
    return int(digest(parts)[:13], 16) / 16**13
