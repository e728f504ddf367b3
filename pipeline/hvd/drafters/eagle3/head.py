"""A head's arithmetic, all but the attention itself. Drafting and training share it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm

from hvd.drafters.weights import Shapes, check_shapes, target_ids
from hvd.targets.lean.layers import Rotation, gated_mlp
from hvd.targets.lean.linear import Linear, side_by_side

if TYPE_CHECKING:
    from hvd.drafters.eagle3.config import HeadConfig

_ATTENTION, _MLP = "midlayer.self_attn", "midlayer.mlp"
_EMBEDDING = "embed_tokens.weight"  # without it, the head shares the target's


def weight_shapes(config: "HeadConfig") -> Shapes:
    hidden, inner, tapped = config.hidden_size, config.intermediate_size, config.target_hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    shapes: Shapes = {
        "fc": (hidden, 3 * tapped),
        "midlayer.input_layernorm": (hidden,),
        "midlayer.hidden_norm": (hidden,),
        f"{_ATTENTION}.q_proj": (queries, 2 * hidden),
        f"{_ATTENTION}.k_proj": (keys, 2 * hidden),
        f"{_ATTENTION}.v_proj": (keys, 2 * hidden),
        f"{_ATTENTION}.o_proj": (hidden, queries),
        "midlayer.post_attention_layernorm": (hidden,),
        f"{_MLP}.gate_proj": (inner, hidden),
        f"{_MLP}.up_proj": (inner, hidden),
        f"{_MLP}.down_proj": (hidden, inner),
        "norm": (hidden,),
        "lm_head": (config.draft_vocab_size, hidden),
    }
    if config.qk_norm:
        shapes |= {f"{_ATTENTION}.{part}_norm": (config.head_dim,) for part in "qk"}
    if config.norm_before_fc:
        shapes["input_norm"] = (3 * tapped,)
    if config.fc_norm:
        shapes |= {f"fc_norm.{third}": (tapped,) for third in range(3)}
    return shapes


def checked_weights(
    name: str, config: "HeadConfig", tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Under their names without `.weight`, and with `target_ids`."""
    shapes = {f"{key}.weight": shape for key, shape in weight_shapes(config).items()}
    if _EMBEDDING in tensors or config.hidden_size != config.target_hidden_size:
        shapes[_EMBEDDING] = config.vocab_size, config.hidden_size
    check_shapes(label := f"{config.KIND} {name}", shapes, tensors)
    ids = target_ids(label, tensors, config.draft_vocab_size, config.vocab_size)
    return {key.removesuffix(".weight"): tensors[key] for key in shapes} | {"target_ids": ids}


class Eagle3Head:
    """A row pairs a state with the *following* token. Its output is its children's state."""

    def __init__(
        self,
        config: "HeadConfig",
        weights: Mapping[str, Tensor],
        make_linear: Callable[[Sequence[Tensor]], Linear] = side_by_side,
    ) -> None:
        self.config = config
        self.target_ids = weights["target_ids"]
        self.device = self.target_ids.device
        self._embedding = weights["embed_tokens"]
        self._norms = {key: weight for key, weight in weights.items() if "norm" in key}
        self._fc = make_linear([weights["fc"]])
        self._query = make_linear([weights[f"{_ATTENTION}.q_proj"]])
        self._key_value = make_linear([weights[f"{_ATTENTION}.{part}_proj"] for part in "kv"])
        self._output = make_linear([weights[f"{_ATTENTION}.o_proj"]])
        self._gate_up = make_linear([weights[f"{_MLP}.{part}_proj"] for part in ("gate", "up")])
        self._down = make_linear([weights[f"{_MLP}.down_proj"]])
        self._lm_head = make_linear([weights["lm_head"]])
        steps = torch.arange(0, config.head_dim, 2, device=self.device)
        self._frequencies = 1 / config.rope_theta ** (steps.float() / config.head_dim)

    def new_memory(self, requests: int, rows: int) -> Tensor:
        """Keys, then values: [requests, 2 * kv_heads, rows, dim]."""
        heads = 2 * self.config.num_key_value_heads
        return self._embedding.new_zeros(requests, heads, rows, self.config.head_dim)

    def fuse(self, features: Tensor) -> Tensor:
        """The state of committed positions, from the target's three hidden states."""
        if self.config.norm_before_fc:
            features = self._normalise(features, "input_norm")
        if self.config.fc_norm:
            thirds = enumerate(features.chunk(3, -1))
            features = torch.cat([self._normalise(t, f"fc_norm.{n}") for n, t in thirds], -1)
        return self._fc(features)

    def inputs(self, tokens: Tensor, states: Tensor) -> Tensor:
        embedded = self._normalise(embedding(tokens, self._embedding), "midlayer.input_layernorm")
        return torch.cat([embedded, self._normalise(states, "midlayer.hidden_norm")], -1)

    def queries(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """[1, rows, heads, dim]"""
        return self._rotate(self._query(inputs), "q", positions)[None]

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> Tensor:
        """[2, kv_heads, rows, dim]"""
        keys, values = self._key_value(inputs).chunk(2, -1)
        keys = self._rotate(keys, "k", positions)
        return torch.stack([keys, values.reshape(keys.shape)]).transpose(1, 2)

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        if self.config.norm_before_residual:
            states = self._normalise(states, "midlayer.hidden_norm")
        states = states + self._output(attended)
        normalised = self._normalise(states, "midlayer.post_attention_layernorm")
        return states + gated_mlp(normalised, self._gate_up, self._down)

    def predict(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits over the draft vocabulary, and the state for the rows' children."""
        normalised = self._normalise(outputs, "norm")
        return self._lm_head(normalised), normalised if self.config.norm_output else outputs

    def _rotate(self, rows: Tensor, part: str, positions: Tensor) -> Tensor:
        heads = rows.unflatten(-1, (-1, self.config.head_dim))
        if self.config.qk_norm:
            heads = self._normalise(heads, f"{_ATTENTION}.{part}_norm")
        return Rotation.at(positions, self._frequencies, heads.dtype).apply_(heads.clone())

    def _normalise(self, rows: Tensor, key: str) -> Tensor:
        weight = self._norms[key].to(rows.dtype)
        return rms_norm(rows, weight.shape, weight, self.config.rms_norm_eps)
