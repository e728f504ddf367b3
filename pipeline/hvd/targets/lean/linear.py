"""Linear layers without module overhead, with packed weights on a CPU."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from hvd.native.compact import CompactLinear, fits_bfloat16
from hvd.native.threads import native_lanes

Linear = Callable[[Tensor], Tensor]


def side_by_side(weights: Sequence[Tensor], biases: Sequence[Tensor | None] = ()) -> Linear:
    """One layer whose output joins those of several that read the same input."""
    weights = [weight.detach() for weight in weights]
    present = [bias.detach() for bias in biases if bias is not None]
    bias = torch.cat(present) if present else None
    if weights[0].is_cpu:
        dtype, lanes = weights[0].dtype, native_lanes()
        # Where oneDNN takes bfloat16, the processor has instructions for it.
        is_native = dtype == torch.bfloat16 and _can_pack(dtype)
        if lanes and not is_native and all(map(fits_bfloat16, weights)):
            return CompactLinear(torch.cat(weights), bias, lanes)
        if _can_pack(dtype):
            return _packed(torch.cat(weights), bias)
    if len(weights) == 1:
        return lambda inputs: linear(inputs, weights[0], bias)

    # Joining the weights would copy them, and a GPU seldom has room for the model twice.
    def apart(inputs: Tensor) -> Tensor:
        outputs = torch.cat([linear(inputs, weight) for weight in weights], -1)
        return outputs if bias is None else outputs.add_(bias)

    return apart


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: multiply(inputs, packed, bias, "none", [], "")


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    """The two operators are private to torch, and missing for some processors and types."""
    weight = torch.linspace(-1, 1, 32 * 16).view(32, 16).to(dtype)
    try:
        outputs = _packed(weight, None)(weight[:3])
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(outputs, linear(weight[:3], weight), rtol=0.02, atol=0.02)
