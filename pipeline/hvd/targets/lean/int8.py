"""Makes a stock model whose projections are int8, from another model or from a checkpoint."""

import copy
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from hvd.base.errors import HVDError
from hvd.native.compact import Int8Linear
from hvd.native.int8_blocks import BLOCK
from hvd.native.threads import native_lanes
from hvd.targets.lean.linear import Int8Projection
from hvd.targets.lean.model import is_supported

Read = Callable[[str], Tensor]  # a weight, by its name
Fill = Callable[[str, Int8Linear, Callable[[], None]], None]  # given a way to pack the layer

EMBEDDING = "model.embed_tokens.weight"
_JOINED = {
    "self_attn": (["q_proj", "k_proj", "v_proj"], ["o_proj"]),
    "mlp": (["gate_proj", "up_proj"], ["down_proj"]),
}


class StoredEmbedding(nn.Module):
    """Keeps the checkpoint's type, which is often half as large, and gives float32."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight).float()


def check_quantize(quantize: str, device: torch.device) -> None:
    if quantize != "int8":
        raise HVDError(f"Unknown quantize {quantize!r}; use int8, or leave it out.")
    if device.type != "cpu":
        raise HVDError(f"int8 runs on a CPU, not on {device}; name the device cpu, or drop it.")
    if not native_lanes():
        raise HVDError("int8 needs an x86 processor with AVX2 and a torch with OpenMP; drop it.")


def is_int8(model: Any) -> bool:
    return isinstance(getattr(model, "lm_head", None), Int8Projection)


def quantized_copy(stock: Any) -> Any:
    """It shares the embedding. `stock` is not changed."""
    check_model(stock)
    with torch.device("meta"):
        empty = type(stock)(copy.deepcopy(stock.config))
    model = quantized_model(empty, stock.state_dict().__getitem__)
    model.generation_config = stock.generation_config
    return model


@torch.no_grad()
def quantized_model(empty: Any, read: Read, fill: Fill = lambda name, layer, pack: pack()) -> Any:
    """Fills a model that has no weights yet. Only one weight is read at a time."""
    model = empty.float().eval()
    check_model(model)
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}

    def checked(name: str) -> Tensor:
        weight = read(name)
        if weight.shape != shapes[name] or not weight.is_floating_point():
            raise ValueError(f"{name} does not fit the model's config")
        return weight

    for names in _joined_names(model):
        _swap_projections(model, names, checked, fill)
    model.set_input_embeddings(StoredEmbedding(checked(EMBEDDING)))
    norms = {name: checked(name).float() for name, _ in model.named_parameters()}
    model.load_state_dict(norms, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def check_model(model: Any) -> None:
    name = type(model).__name__
    if not is_supported(model):
        raise HVDError(
            f"int8 is for Llama, Qwen2 and Qwen3 models without windows, adapters, hooks, "
            f"patches or another quantisation, and this {name} is not one; drop it."
        )
    if not has_whole_blocks(model):
        raise HVDError(
            f"int8 needs widths that are multiples of {BLOCK}, unlike this {name}'s; drop it."
        )


def has_whole_blocks(model: Any) -> bool:
    config, attention = model.config, model.model.layers[0].self_attn
    sizes = config.hidden_size, config.intermediate_size, attention.head_dim
    return not any(size % BLOCK for size in sizes)


def _joined_names(model: Any) -> Iterator[list[str]]:
    for number in range(len(model.model.layers)):
        for part, groups in _JOINED.items():
            yield from ([f"model.layers.{number}.{part}.{it}" for it in group] for group in groups)
    yield ["lm_head"]


def _swap_projections(model: Any, names: list[str], read: Read, fill: Fill) -> None:
    layers, lanes = [model.get_submodule(name) for name in names], native_lanes()
    assert lanes
    ends = list(accumulate((layer.out_features for layer in layers), initial=0))
    bias = None if layers[0].bias is None else torch.cat([read(f"{n}.bias") for n in names])
    joined = Int8Linear((ends[-1], layers[0].in_features), bias, lanes)
    fill(names[0], joined, lambda: joined.pack(read(f"{name}.weight") for name in names))
    for name, columns in zip(names, pairwise(ends), strict=True):
        model.set_submodule(name, Int8Projection(joined, slice(*columns)))
