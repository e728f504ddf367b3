"""The pieces of a Llama-style layer, as plain functions of tensors."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from hvd.targets.lean.linear import Linear

# Not cuDNN's, which builds a plan for every new length of the keys.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


def attention_bias(visible: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """From [batch, tokens, span] booleans to the additive mask that `attend` takes."""
    batch, tokens, span = visible.shape
    bias = visible.new_full((batch, tokens, group, span), -torch.inf, dtype=dtype)
    return bias.masked_fill_(visible[:, :, None], 0).view(batch, 1, tokens * group, span)


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """Queries are [batch, tokens, heads, dim]; keys and values [batch, kv_heads, span, dim].

    The heads that share a key are stacked as extra queries, so each key is read once.
    """
    batch, tokens, _, dim = queries.shape
    kv_heads = keys.shape[1]
    stacked = queries.view(batch, tokens, kv_heads, -1).transpose(1, 2)
    stacked = stacked.reshape(batch, kv_heads, -1, dim)
    with sdpa_kernel(_CUDA_KERNELS) if queries.is_cuda else nullcontext():
        mixed = scaled_dot_product_attention(stacked, keys, values, bias)
    return mixed.reshape(batch, kv_heads, tokens, -1).transpose(1, 2).reshape(batch * tokens, -1)


def gated_mlp(inputs: Tensor, gate_up: Linear, down: Linear) -> Tensor:
    gate, up = gate_up(inputs).chunk(2, -1)
    return down(silu(gate).mul_(up))
