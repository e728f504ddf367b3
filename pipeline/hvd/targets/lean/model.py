"""A lean forward pass for the Llama, Qwen2 and Qwen3 families."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, rms_norm

from hvd.base.host_memory import zeros
from hvd.targets.lean.layers import Rotation, gated_mlp
from hvd.targets.lean.linear import Int8Projection, Linear, side_by_side
from hvd.targets.lean.originals import is_original
from hvd.targets.lean.stores import Store

PLAIN_WEIGHTS: set[type] = {nn.Parameter}  # a subclass may be quantised
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    qk_norm: Tensor | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


def is_supported(model: Any) -> bool:
    """Adapters, quantised weights, hooks, patches and split models need the model's own forward."""
    if not is_original(model):
        return False
    config = model.config
    projections = [
        module for name, module in model.named_modules() if name.endswith(("_proj", "lm_head"))
    ]
    return (
        config.hidden_act == "silu"
        and not getattr(config, "quantization_config", None)
        and config.rope_parameters["rope_type"] in _FIXED_ROTATIONS
        and not _has_window(config)
        and all(map(_is_plain, projections))
        and len({(weight.device, weight.dtype) for weight in model.parameters()}) == 1
    )


def _is_plain(projection: Any) -> bool:
    if type(projection) is nn.Linear:
        return type(projection.weight) in PLAIN_WEIGHTS
    return type(projection) is Int8Projection


def _has_window(config: Any) -> bool:
    """Llama's layers know of none, but `generate` trims their cache by a stray setting."""
    if kinds := getattr(config, "layer_types", None):
        return set(kinds) != {"full_attention"}
    windows = (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))
    return any(window and window < config.max_position_embeddings for window in windows)


class LeanModel:
    """Shares the stock model's tensors, or holds packed copies. It never changes them."""

    def __init__(self, model: Any) -> None:
        config, body = model.config, model.model
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_dim: int = body.layers[0].self_attn.head_dim
        self.epsilon: float = config.rms_norm_eps
        self.frequencies = body.rotary_emb.inv_freq.float()
        self.rotation_scale = body.rotary_emb.attention_scaling
        self.embedding = body.embed_tokens.weight.detach()
        self.layers = [self._convert(layer) for layer in body.layers]
        self.final_norm = body.norm.weight.detach()
        self.output_layer = _joined(model.lm_head)

    def _convert(self, layer: Any) -> Layer:
        attention, mlp = layer.self_attn, layer.mlp
        qk_norm = None
        if hasattr(attention, "q_norm"):
            query = attention.q_norm.weight.detach().expand(self.heads, -1)
            key = attention.k_norm.weight.detach().expand(self.kv_heads, -1)
            qk_norm = torch.cat([query, key])
        return Layer(
            attention_norm=layer.input_layernorm.weight.detach(),
            qkv=_joined(attention.q_proj, attention.k_proj, attention.v_proj),
            qk_norm=qk_norm,
            output=_joined(attention.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight.detach(),
            gate_up=_joined(mlp.gate_proj, mlp.up_proj),
            down=_joined(mlp.down_proj),
        )

    def new_memory(self, sequences: int, tokens: int) -> Tensor:
        """Keys, then values, addressed by position: [layers, batch, 2 * kv_heads, tokens, dim]."""
        shape = (len(self.layers), sequences, 2 * self.kv_heads, tokens, self.head_dim)
        # Zeros, because a masked NaN would still poison the attention's sum.
        return zeros(shape, self.dtype, self.device)

    def run(
        self, tokens: Tensor, positions: Tensor, store: Store, taps: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the last hidden states and the tapped ones, with a row for each token."""
        rotation = Rotation.at(positions, self.frequencies, self.dtype, self.rotation_scale)
        hidden, tapped = embedding(tokens, self.embedding), {}
        for number, layer in enumerate(self.layers):
            if number in taps:
                tapped[number] = hidden
            qkv = layer.qkv(self._normalise(hidden, layer.attention_norm))
            qkv = qkv.view(len(tokens), -1, self.head_dim)
            qk = qkv[:, : self.heads + self.kv_heads]
            if layer.qk_norm is not None:
                torch.mul(self._normalise(qk, None), layer.qk_norm, out=qk)
            rotation.apply_(qk)
            hidden = layer.output(store(number, qkv)).add_(hidden)
            normalised = self._normalise(hidden, layer.mlp_norm)
            hidden = gated_mlp(normalised, layer.gate_up, layer.down).add_(hidden)
        if len(self.layers) in taps:
            tapped[len(self.layers)] = self.final_state(hidden)
        return hidden, torch.cat([tapped[number] for number in taps], -1) if taps else None

    def final_state(self, hidden: Tensor) -> Tensor:
        return self._normalise(hidden, self.final_norm.to(hidden.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output_layer(self.final_state(hidden))

    def _normalise(self, hidden: Tensor, weight: Tensor | None) -> Tensor:
        return rms_norm(hidden, hidden.shape[-1:], weight, self.epsilon)


def _joined(*layers: Any) -> Linear:
    if isinstance(layers[0], Int8Projection):
        return layers[0].joined
    return side_by_side([layer.weight for layer in layers], [layer.bias for layer in layers])
