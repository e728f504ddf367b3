"""Where a pass writes each layer's new keys and values, and how its tokens attend over them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvd.base.transfers import to_device
from hvd.targets.interface import Block
from hvd.targets.lean.attention import attention_over, ragged_kernel
from hvd.targets.slots import Inputs, pad_blocks

# From a layer's number, and its queries, keys and values as [tokens, heads + 2 * kv_heads, dim],
# to [tokens, heads * dim].
Store = Callable[[int, Tensor], Tensor]


def in_buffer(memory: Tensor, heads: int, inputs: Inputs) -> Store:
    """For one sequence in [layers, 1, 2 * kv_heads, span, dim]. A graph can replay it."""
    attend = attention_over(memory[0], heads, inputs.starts, inputs.ancestry)
    places = inputs.slots[:, None, :, None].expand(-1, memory.shape[2], -1, memory.shape[4])
    layers = memory.unbind()

    def store(layer: int, qkv: Tensor) -> Tensor:
        layers[layer].scatter_(2, places, qkv[None, :, heads:].transpose(1, 2))
        return attend(qkv[None, :, :heads], layers[layer])

    return store


def in_own_memories(
    memories: Sequence[Tensor], heads: int, blocks: Sequence[Block], starts: Sequence[int]
) -> Store:
    """Each block has a memory of [layers, 2 * kv_heads, tokens, dim]."""
    first, counts = memories[0], [len(block) for block in blocks]
    inputs = pad_blocks(blocks, starts, max(counts)).to(first.device)
    shape = heads, first.shape[1] // 2, first.shape[3]
    if (
        len(blocks) > 1
        and first.is_cuda
        and (kernel := ragged_kernel(first.device, first.dtype, *shape))
    ):
        return all_at_once(kernel(memories, counts, inputs.starts, inputs.ancestry), counts, inputs)
    stores = [
        _in_row(memory[:, None, :, : start + count], heads, inputs, row, count)
        for row, (memory, start, count) in enumerate(zip(memories, starts, counts, strict=True))
    ]
    if len(stores) == 1:
        return stores[0]
    return lambda layer, qkv: torch.cat(
        [store(layer, part) for store, part in zip(stores, qkv.split(counts), strict=True)]
    )


def _in_row(memory: Tensor, heads: int, inputs: Inputs, row: int, count: int) -> Store:
    """The block fills the last places of `memory`."""
    seen = inputs.starts[row, None], inputs.ancestry[row, None, :count, :count]
    attend, layers, new = attention_over(memory[0], heads, *seen), memory.unbind(), memory[:, 0]
    places = new[:, :, -count:].transpose(1, 2).unbind()

    def store(layer: int, qkv: Tensor) -> Tensor:
        places[layer].copy_(qkv[:, heads:])
        return attend(qkv[None, :, :heads], layers[layer])

    return store


def all_at_once(padded_store: Store, counts: Sequence[int], inputs: Inputs) -> Store:
    """`padded_store` takes [rows, width, ...]. Only the new tokens are padded, and no memory is."""
    shape = rows, width = inputs.tokens.shape
    if min(counts) == width:
        return lambda layer, qkv: padded_store(layer, qkv.unflatten(0, shape))
    places = [row * width + at for row, count in enumerate(counts) for at in range(count)]
    real = to_device(places, inputs.tokens.device)

    def store(layer: int, qkv: Tensor) -> Tensor:
        padded = qkv.new_zeros(rows * width, *qkv.shape[1:]).index_copy_(0, real, qkv)
        return padded_store(layer, padded.unflatten(0, shape))[real]

    return store
