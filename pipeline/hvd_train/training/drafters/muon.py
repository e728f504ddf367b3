"""Muon (Jordan et al., 2024) in a chosen precision.

`torch.optim.Muon` always multiplies in bfloat16, which takes a hundred times as long as float32 on
a processor that lacks it.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2  # updates are scaled to it, so one learning rate serves both optimisers
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # its iterates take every singular value near 1
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype, **defaults: float) -> None:
        """`defaults` are lr and weight_decay."""
        super().__init__(matrices, defaults)
        self._dtype = dtype

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for matrix in group["params"]:
                self._update(matrix, group["lr"], group["weight_decay"])
        return loss

    @torch.no_grad()
    def _update(self, matrix: Tensor, rate: float, decay: float) -> None:
        assert matrix.grad is not None
        average = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
        average.lerp_(matrix.grad, 1 - _MOMENTUM)
        direction = _orthogonalised(matrix.grad.lerp(average, _MOMENTUM).to(self._dtype))
        size = _ADAM_UPDATE_RMS * max(matrix.shape) ** 0.5
        matrix.mul_(1 - rate * decay).sub_(direction, alpha=rate * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T.contiguous()).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        square = matrix @ matrix.T
        factor = quintic * (square @ square) + cubic * square
        factor.diagonal().add_(linear)
        matrix = factor @ matrix
    return matrix
