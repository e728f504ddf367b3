"""Small helpers for a run's files. Work in progress has a name that starts with a dot."""

import json
from pathlib import Path

from pydantic_core import to_jsonable_python

from hvd.base.files import atomic_file, digest

INTERNAL = ".hvd"  # in the output folder: stamps, journals, the lock and retired traces


def write_json(path: Path, value: object) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(to_jsonable_python(value), indent=2) + "\n")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("[!.]*") if path.is_file())


def unit_hash(*parts: object) -> float:
    """A stable number in [0, 1)."""
    return int(digest(parts)[:13], 16) / 16**13
