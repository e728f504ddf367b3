"""A CPU linear layer that stores bfloat16 weights and computes in float32.

Most checkpoints are published in bfloat16, so even a float32 model loses nothing by it, and a short
pass, which waits for memory, reads half as much.
"""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hvd.targets.tiles import AVX2, AVX512, JOB, Tile, compile_worker

_Job = ctypes.c_int64 * len(JOB)


class CompactLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, tile: Tile) -> None:
        self._width, self._depth = weight.shape
        self._bias = bias
        padded = pad(weight.bfloat16(), (0, 0, 0, -self._width % (2 * tile.lanes)))
        self._padded_width = len(padded)
        self._panels = padded.view(-1, 2, tile.lanes, self._depth).permute(0, 3, 2, 1).contiguous()
        self._worker = compile_worker(tile).address
        self._in_parallel = _torch_thread_pool()

    def __call__(self, inputs: Tensor) -> Tensor:
        """`inputs` is [rows, depth]."""
        rows, depth = inputs.shape
        if depth != self._depth or not inputs.is_cpu:  # the kernel checks nothing
            raise ValueError(f"Expected rows of {self._depth} numbers on the CPU.")
        floats = inputs.float().contiguous()
        outputs = floats.new_empty(rows, self._padded_width)
        addresses = floats.data_ptr(), self._panels.data_ptr(), outputs.data_ptr()
        job = _Job(0, *addresses, rows, depth, self._panels.shape[0])
        self._in_parallel(self._worker, job, torch.get_num_threads(), 0)
        if self._padded_width != self._width:
            outputs = outputs[:, : self._width].contiguous()
        if self._bias is not None:
            outputs += self._bias
        return outputs if floats is inputs else outputs.to(inputs.dtype)


def fits_bfloat16(weight: Tensor) -> bool:
    return weight.dtype in (torch.float32, torch.bfloat16) and torch.equal(
        weight.bfloat16().to(weight.dtype), weight
    )


@cache
def native_tile() -> Tile | None:
    """None where the kernel cannot run."""
    tiles = {"AVX2": AVX2, "AVX512": AVX512}
    return tiles.get(torch.backends.cpu.get_cpu_capability()) if _torch_thread_pool() else None


@cache
def _torch_thread_pool() -> Any:
    """Torch's OpenMP threads spin between operations, and would starve a pool of our own."""
    try:
        run = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return None
    run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    run.restype = None
    return run
