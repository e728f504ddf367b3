"""Compiles the per-token code with numba, and keeps the machine code between runs."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from hvd.machine import cache_folder

Function = TypeVar("Function", bound=Callable[..., object])


def _code_folder() -> str:
    # numba notices edits to a kernel's own file, but not to the files of kernels that it calls.
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    root = os.environ.get("NUMBA_CACHE_DIR") or cache_folder()
    return str(Path(root) / f"kernels-{digest.hexdigest()[:12]}")


_CODE_FOLDER = _code_folder()


def kernel(function: Function) -> Function:
    """Compile on first call. A kernel may not allocate: it runs without reference counting."""
    config: Any = numba.config
    njit: Any = numba.njit
    users_folder, config.CACHE_DIR = config.CACHE_DIR, _CODE_FOLDER
    try:
        return cast(Function, njit(cache=True, _nrt=False)(function))
    finally:
        config.CACHE_DIR = users_folder
