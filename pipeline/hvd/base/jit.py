"""Compiles the per-token code with numba, and keeps the machine code between runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from hvd.base.files import cache_folder
from hvd.base.source_code import code_digest

Function = TypeVar("Function", bound=Callable[..., object])
Record = Any  # one element of a structured array; kernels change it in place

_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder())
_OPTIONS = {"cache": True, "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile on first call. A kernel may not allocate: it runs without reference counting."""
    njit: Any = numba.njit
    with _kept_by_its_source(function):
        return cast(Function, njit(**_OPTIONS, error_model="numpy")(function))


@cache
def c_function(function: Callable[[int], None]) -> Any:
    """A kernel of one integer, which C code can call at its `address`."""
    cfunc: Any = numba.cfunc
    with _kept_by_its_source(function):
        return cfunc("void(int64)", **_OPTIONS, error_model="numpy")(function)


@contextmanager
def _kept_by_its_source(function: Any) -> Iterator[None]:
    """numba notices edits to a kernel's own file, but not to the files of kernels that it calls."""
    config: Any = numba.config
    folder = _ROOT / "kernels" / code_digest(function.__module__)[:12]
    users_folder, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        yield
    finally:
        config.CACHE_DIR = users_folder
