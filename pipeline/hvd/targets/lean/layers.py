"""The pieces of a Llama-style layer, as plain functions of tensors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from hvd.targets.lean.linear import Linear


class Rotation(NamedTuple):
    """Rotary embedding for some positions, shaped [..., tokens, 1, head_dim]."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def at(
        cls, positions: Tensor, frequencies: Tensor, dtype: torch.dtype, scale: float = 1.0
    ) -> "Rotation":
        angles = positions[..., None, None].float() * frequencies
        cos, sin = angles.cos() * scale, angles.sin() * scale
        return cls(torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype))

    def apply_(self, heads: Tensor) -> Tensor:
        swapped = heads.roll(heads.shape[-1] // 2, -1)
        return heads.mul_(self.cos).addcmul_(swapped, self.signed_sin)


def gated_mlp(inputs: Tensor, gate_up: Linear, down: Linear) -> Tensor:
    gate, up = gate_up(inputs).chunk(2, -1)
    return down(silu(gate).mul_(up))
