"""Attention of a tree of tokens over stored keys and values, by the best kernel that works here."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hvd.base.errors import first_line, is_out_of_memory
from hvd.targets.slots import visible_keys

# From queries [rows, tokens, heads, dim], and a layer's keys and then values as
# [rows, 2 * kv_heads, span, dim], to [rows * tokens, heads * dim].
Attend = Callable[[Tensor, Tensor], Tensor]

# Not cuDNN's, which builds a plan for every new length of the keys.
_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_over(memory: Tensor, heads: int, starts: Tensor, ancestry: Tensor) -> Attend:
    """For layers that are shaped like `memory`.

    A token sees the first `starts` [rows, 1] keys of its row, and of the next ones those that
    `ancestry` [rows, tokens, keys] marks.
    """
    shape = heads, memory.shape[1] // 2, memory.shape[3]
    if memory.is_cuda and (kernel := split_kernel(memory.device, memory.dtype, *shape)):
        return partial(kernel, starts=starts, ancestry=ancestry)
    return plain_attention(memory, heads, starts, ancestry)


def plain_attention(memory: Tensor, heads: int, starts: Tensor, ancestry: Tensor) -> Attend:
    return masked_attention(memory, heads, visible_keys(starts, ancestry, memory.shape[2]))


def masked_attention(memory: Tensor, heads: int, visible: Tensor) -> Attend:
    """`visible` is [rows, tokens, span]."""
    group = 2 * heads // memory.shape[1]
    rows, tokens, span = visible.shape
    bias = memory.new_full((rows, tokens, group, span), -torch.inf)
    bias = bias.masked_fill_(visible[:, :, None], 0).view(rows, 1, tokens * group, span)
    return partial(_attend, bias=bias)


def _attend(queries: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
    """The heads that share a key are stacked as extra queries, so each key is read once."""
    (rows, tokens, _, dim), kv_heads = queries.shape, memory.shape[1] // 2
    stacked = queries.view(rows, tokens, kv_heads, -1).transpose(1, 2)
    stacked = stacked.reshape(rows, kv_heads, -1, dim)
    keys, values = memory.chunk(2, 1)
    with sdpa_kernel(_CUDA_KERNELS) if queries.is_cuda else nullcontext():
        mixed = scaled_dot_product_attention(stacked, keys, values, bias)
    return mixed.reshape(rows, kv_heads, tokens, -1).transpose(1, 2).reshape(rows * tokens, -1)


@cache
def split_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int
) -> Callable[..., Tensor] | None:
    """It is tried first, since Triton needs Linux, a C compiler and a recent card."""
    generator = torch.Generator(device).manual_seed(0)
    random = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    memory, starts = random(1, 2 * kv_heads, 1024, dim), torch.full((1, 1), 300, device=device)
    try:
        from hvd.targets.lean.split_attention import split_attention

        processors = torch.cuda.get_device_properties(device).multi_processor_count
        kernel = partial(split_attention, processors=processors)
        for tokens in (1, 40, 512):
            queries, ancestry = random(1, tokens, heads, dim), random(1, tokens, tokens) > 0
            expected = plain_attention(memory, heads, starts, ancestry)(queries, memory)
            torch.testing.assert_close(
                kernel(queries, memory, starts, ancestry), expected, atol=0.02, rtol=0.02
            )
    except Exception as error:  # the compilers' faults share no base class
        if is_out_of_memory(error):
            raise
        warnings.warn(
            f"The Triton kernel for attention failed ({first_line(error)}); "
            "using torch's, which is slow at long contexts.",
            stacklevel=2,
        )
        return None
    return kernel
