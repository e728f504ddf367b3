"""Compiles the per-token code with numba, and keeps the machine code between runs."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from hvd.base.machine import cache_folder

Function = TypeVar("Function", bound=Callable[..., object])
Record = Any  # one element of a structured array; kernels change it in place

_ROOT = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_folder())
_OPTIONS = {"cache": True, "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile on first call. A kernel may not allocate: it runs without reference counting."""
    njit: Any = numba.njit
    with _kept_with_its_package(function):
        return cast(Function, njit(**_OPTIONS, error_model="numpy")(function))


@cache
def c_function(function: Callable[[int], None]) -> Any:
    """A kernel of one integer, which C code can call at its `address`."""
    cfunc: Any = numba.cfunc
    with _kept_with_its_package(function):
        return cfunc("void(int64)", **_OPTIONS, error_model="numpy")(function)


@contextmanager
def _kept_with_its_package(function: Any) -> Iterator[None]:
    config: Any = numba.config
    package = Path(function.__code__.co_filename).parent
    users_folder, config.CACHE_DIR = config.CACHE_DIR, _code_folder(package)
    try:
        yield
    finally:
        config.CACHE_DIR = users_folder


@cache
def _code_folder(package: Path) -> str:
    # numba notices edits to a kernel's own file, but not to the files of kernels that it calls.
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(package.glob("*.py")))))
    return str(_ROOT / f"kernels-{digest.hexdigest()[:12]}")
