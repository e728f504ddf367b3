"""Linear layers without module overhead, with packed weights on a CPU."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hvd.native.compact import CompactLinear, Int8Linear
from hvd.native.processor import this_processor
from hvd.native.threads import native_lanes

Linear = Callable[[Tensor], Tensor]


class Int8Projection(nn.Module):
    """Stands in a stock model for one of the layers that are `joined`."""

    def __init__(self, joined: Int8Linear, columns: slice) -> None:
        super().__init__()
        self.joined, self._columns = joined, columns

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.joined(inputs.flatten(0, -2))[:, self._columns]
        return outputs.contiguous().view(*inputs.shape[:-1], -1)


def why_not_native(dtype: torch.dtype) -> str | None:
    """Why torch's kernels are left to multiply weights of this type on this CPU, if they are."""
    if not native_lanes():
        return "HVD's kernels need AVX2, and a torch with OpenMP"
    if dtype == torch.bfloat16 and this_processor().has_amx and _can_pack(dtype):
        return "they multiply bfloat16 with AMX"
    return "they keep double precision" if dtype == torch.float64 else None


def side_by_side(weights: Sequence[Tensor], biases: Sequence[Tensor | None] = ()) -> Linear:
    """One layer whose output joins those of several that read the same input."""
    weights = [weight.detach() for weight in weights]
    present = [bias.detach() for bias in biases if bias is not None]
    bias = torch.cat(present) if present else None
    if weights[0].is_cpu:
        dtype, lanes = weights[0].dtype, native_lanes()
        if lanes and not why_not_native(dtype):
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
