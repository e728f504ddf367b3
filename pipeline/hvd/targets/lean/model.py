"""A lean forward pass for the Llama, Qwen2 and Qwen3 families."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, rms_norm

from hvd.targets.lean.attention import attention_over
from hvd.targets.lean.layers import Rotation, gated_mlp
from hvd.targets.lean.linear import Int8Projection, Linear, side_by_side
from hvd.targets.slots import Inputs

FAMILIES = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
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
    """Adapters, quantised weights, hooks and split models need the model's own forward."""
    if type(model).__name__ not in FAMILIES:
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
        and not any(map(_is_hooked, model.modules()))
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


def _is_hooked(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # Those of transformers only record hidden states.
    owners = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return hasattr(module, "_hf_hook") or any(not o.startswith("transformers.") for o in owners)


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
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def run(
        self, inputs: Inputs, memory: Tensor, taps: Sequence[int] = (), real: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Write the tokens' keys and values into `memory`, and attend over all of it.

        Returns the last hidden states and the tapped ones, a row for each of batch * tokens, or
        only for those that are `real` and not padding.
        """
        batch, tokens = inputs.tokens.shape
        heads, kv_heads, dim = self.heads, self.kv_heads, self.head_dim
        attend = attention_over(memory[0], heads, inputs.starts, inputs.ancestry)
        rotation = Rotation.at(inputs.positions, self.frequencies, self.dtype, self.rotation_scale)
        places = inputs.slots[:, None, :, None].expand(-1, 2 * kv_heads, -1, dim)

        ids = inputs.tokens.reshape(-1)
        hidden = embedding(ids if real is None else ids[real], self.embedding)
        tapped = {}
        for number, (layer, store) in enumerate(zip(self.layers, memory.unbind(), strict=True)):
            if number in taps:
                tapped[number] = hidden
            qkv = layer.qkv(self._normalise(hidden, layer.attention_norm))
            if real is not None:
                qkv = qkv.new_zeros(len(ids), qkv.shape[1]).index_copy_(0, real, qkv)
            qkv = qkv.view(batch, tokens, -1, dim)
            qk = qkv[:, :, : heads + kv_heads]
            if layer.qk_norm is not None:
                torch.mul(self._normalise(qk, None), layer.qk_norm, out=qk)
            rotation.apply_(qk)
            store.scatter_(2, places, qkv[:, :, heads:].transpose(1, 2))
            mixed = attend(qkv[:, :, :heads], store)
            hidden = layer.output(mixed if real is None else mixed[real]).add_(hidden)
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
