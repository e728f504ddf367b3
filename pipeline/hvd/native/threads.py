"""Runs kernels on torch's own OpenMP threads. They spin when idle, and would starve ours."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvd.base.jit import c_function
from hvd.native.tiles import AVX2, AVX512

_PAUSE_SOFT = 1  # OpenMP's omp_pause_soft


@cache
def native_lanes() -> int | None:
    """None where the kernels cannot run."""
    lanes = {"AVX2": AVX2, "AVX512": AVX512}
    return lanes.get(torch.backends.cpu.get_cpu_capability()) if _openmp() else None


def on_all_threads(work: Callable[[int], None], job: np.ndarray, threads: int) -> None:
    """`work` is given the place of `job`."""
    _openmp().GOMP_parallel(c_function(work).address, place(job), threads, 0)


def barrier_address() -> int:
    """Of a C function that returns once all threads have called it."""
    return ctypes.cast(_openmp().GOMP_barrier, ctypes.c_void_p).value or 0


def place(data: Tensor | np.ndarray | None) -> int:
    """The caller keeps `data` alive. None is 0."""
    if data is None:
        return 0
    return (data.data_ptr() if isinstance(data, Tensor) else data.ctypes.data) // 4


@cache
def _openmp() -> Any:
    try:
        library = ctypes.CDLL(torch._C.__file__)
        start = library.GOMP_parallel
    except (AttributeError, OSError):
        return None
    start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    start.restype = None
    return library


def _end_idle_threads() -> None:
    """A forked child would wait forever for its parent's threads. Both start new ones at need."""
    if pause := getattr(_openmp(), "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads)
