"""A block drafter's arithmetic, all but the attention itself. Drafting and training share it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm

from hvd.drafters.weights import Shapes, check_shapes, target_ids
from hvd.targets.lean.layers import Rotation, gated_mlp
from hvd.targets.lean.linear import Linear, side_by_side

if TYPE_CHECKING:
    from hvd.drafters.block.config import BlockConfig

_MARKOV, _CONFIDENCE = "markov_head.markov_w", "confidence_head.proj"
_UNUSED = "mask_embedding"  # a placeholder; the mask is a row of the vocabulary

# Of a layer's number, queries [rows, heads, dim], and the same rows' keys and then values as
# [2 * kv_heads, rows, dim]. It gives [rows, heads * dim].
AttendBlock = Callable[[int, Tensor, Tensor], Tensor]


def weight_shapes(config: "BlockConfig") -> Shapes:
    """Without the embedding and the output layer, which may be the target's."""
    hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    of_layer: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (dim,),
        "self_attn.k_norm": (dim,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes: Shapes = {
        "fc": (hidden, len(config.target_layers) * config.target_hidden_size),
        "hidden_norm": (hidden,),
        "norm": (hidden,),
    }
    for number in range(config.num_hidden_layers):
        shapes |= {f"layers.{number}.{key}": shape for key, shape in of_layer.items()}
    if rank := config.markov_rank:
        shapes[f"{_MARKOV}1"] = config.vocab_size, rank
        shapes[f"{_MARKOV}2"] = config.draft_vocab_size, rank
    if config.enable_confidence_head:
        shapes[_CONFIDENCE] = 1, hidden + rank * config.confidence_head_with_markov
    return shapes


def checked_weights(
    name: str, config: "BlockConfig", tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Under their names without `.weight`, and with `target_ids`."""
    shapes, is_resized = weight_shapes(config), config.hidden_size != config.target_hidden_size
    if is_resized or "embed_tokens.weight" in tensors:
        shapes["embed_tokens"] = config.vocab_size, config.hidden_size
    if is_resized or "lm_head.weight" in tensors or config.draft_vocab_size != config.vocab_size:
        shapes["lm_head"] = config.draft_vocab_size, config.hidden_size
    shapes = {f"{key}.weight": shape for key, shape in shapes.items()}
    if config.enable_confidence_head:
        shapes[f"{_CONFIDENCE}.bias"] = (1,)
    label = f"{config.KIND} {name}"
    check_shapes(label, shapes, {key: it for key, it in tensors.items() if _UNUSED not in key})
    ids = target_ids(label, tensors, config.draft_vocab_size, config.vocab_size)
    return {key.removesuffix(".weight"): tensors[key] for key in shapes} | {"target_ids": ids}


class BlockModel:
    """The root and the masks attend to each other, and to keys made from the target's states."""

    def __init__(
        self,
        config: "BlockConfig",
        weights: Mapping[str, Tensor],
        output_layer: Linear,
        make_linear: Callable[[Sequence[Tensor]], Linear] = side_by_side,
    ) -> None:
        def joined(number: int, part: str, *names: str) -> Linear:
            return make_linear([weights[f"layers.{number}.{part}.{it}_proj"] for it in names])

        self.config, self.logits = config, output_layer
        self.target_ids = weights["target_ids"]
        self.device = self.target_ids.device
        kept = ("norm", "embed_tokens", f"{_MARKOV}1", _CONFIDENCE)
        self._weights = {key: it for key, it in weights.items() if any(k in key for k in kept)}
        self._fc = make_linear([weights["fc"]])
        self._markov = make_linear([weights[f"{_MARKOV}2"]]) if config.markov_rank else None
        layers = range(config.num_hidden_layers)
        self._query = [joined(number, "self_attn", "q") for number in layers]
        self._key_value = [joined(number, "self_attn", "k", "v") for number in layers]
        self._output = [joined(number, "self_attn", "o") for number in layers]
        self._gate_up = [joined(number, "mlp", "gate", "up") for number in layers]
        self._down = [joined(number, "mlp", "down") for number in layers]
        steps = torch.arange(0, config.head_dim, 2, device=self.device)
        self._frequencies = 1 / config.rope_theta ** (steps.float() / config.head_dim)

    def new_memory(self, requests: int, rows: int) -> Tensor:
        """Each layer's keys, then its values: [requests, layers * 2 * kv_heads, rows, dim]."""
        heads = self.config.num_hidden_layers * 2 * self.config.num_key_value_heads
        return self._weights["embed_tokens"].new_zeros(requests, heads, rows, self.config.head_dim)

    def context(self, features: Tensor, positions: Tensor) -> Tensor:
        """The memory of committed positions, from the target's hidden states."""
        states = self._normalise(self._fc(features), "hidden_norm")
        rotation = Rotation.at(positions, self._frequencies, states.dtype)
        layers = range(self.config.num_hidden_layers)
        return torch.cat([self._keys_and_values(number, states, rotation) for number in layers])

    def run(self, roots: Tensor, starts: Tensor, attend: AttendBlock) -> Tensor:
        """A block for each root, which stands at its start. Gives [roots, draft_tokens, size]."""
        config = self.config
        masks = roots.new_full((len(roots), config.block_size - 1), config.mask_token_id)
        tokens = torch.cat([roots[:, None], masks], 1).flatten()
        positions = starts.view(-1, 1) + torch.arange(config.block_size, device=self.device)
        hidden = embedding(tokens, self._weights["embed_tokens"])
        rotation = Rotation.at(positions.flatten(), self._frequencies, hidden.dtype)
        for number in range(config.num_hidden_layers):
            inputs = self._normalise(hidden, f"layers.{number}.input_layernorm")
            queries = self._rotate(number, "q", self._query[number](inputs), rotation)
            mixed = attend(number, queries, self._keys_and_values(number, inputs, rotation))
            hidden = hidden + self._output[number](mixed)
            inputs = self._normalise(hidden, f"layers.{number}.post_attention_layernorm")
            hidden = hidden + gated_mlp(inputs, self._gate_up[number], self._down[number])
        blocks = self._normalise(hidden, "norm").view(len(roots), config.block_size, -1)
        return blocks[:, -config.draft_tokens :]

    def bias(self, previous: Tensor) -> Tensor:
        """What DSpark adds to a position's logits after each of these tokens."""
        assert self._markov
        embedded = embedding(previous.flatten(), self._weights[f"{_MARKOV}1"])
        return self._markov(embedded).view(*previous.shape, -1)

    def confidence(self, states: Tensor, previous: Tensor) -> Tensor:
        """DSpark's chance that its best token is accepted. `states` has one for each row."""
        inputs = states[:, None].expand(*previous.shape, -1)
        if self.config.confidence_head_with_markov and self._markov:
            inputs = torch.cat([inputs, embedding(previous, self._weights[f"{_MARKOV}1"])], -1)
        weight, bias = self._weights[_CONFIDENCE], self._weights[f"{_CONFIDENCE}.bias"]
        return (inputs.float() @ weight.float().T + bias).sigmoid()

    def _keys_and_values(self, layer: int, inputs: Tensor, rotation: Rotation) -> Tensor:
        keys, values = self._key_value[layer](inputs).chunk(2, -1)
        keys = self._rotate(layer, "k", keys, rotation)
        return torch.cat([keys, values.reshape(keys.shape)], 1).transpose(0, 1)

    def _rotate(self, layer: int, part: str, rows: Tensor, rotation: Rotation) -> Tensor:
        heads = rows.unflatten(-1, (-1, self.config.head_dim))
        normalised = self._normalise(heads, f"layers.{layer}.self_attn.{part}_norm")
        return rotation.apply_(normalised.clone())

    def _normalise(self, rows: Tensor, key: str) -> Tensor:
        weight = self._weights[key].to(rows.dtype)
        return rms_norm(rows, weight.shape, weight, self.config.rms_norm_eps)
