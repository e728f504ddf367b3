"""A head's arithmetic, all but the attention itself. Drafting and training share it."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding, rms_norm

from hvd.base.errors import HVDError
from hvd.drafters.eagle3.config import HeadConfig
from hvd.targets.lean.layers import Rotation, gated_mlp
from hvd.targets.lean.linear import Linear, side_by_side

_ATTENTION, _MLP = "midlayer.self_attn", "midlayer.mlp"


def weight_shapes(config: HeadConfig) -> dict[str, tuple[int, ...]]:
    hidden, inner, tapped = config.hidden_size, config.intermediate_size, config.target_hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    shapes: dict[str, tuple[int, ...]] = {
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
    name: str, config: HeadConfig, tensors: Mapping[str, Tensor], target_embedding: Tensor
) -> dict[str, Tensor]:
    """On the target's device and in its dtype, with the embedding and each draft index's id."""
    shapes = {**weight_shapes(config), "embed_tokens": (config.vocab_size, config.hidden_size)}
    found = {"embed_tokens.weight": target_embedding, **tensors}
    weights = {}
    for key, shape in shapes.items():
        tensor = found.get(f"{key}.weight")
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            raise _damaged(name, f"{key}.weight is missing or not of shape {list(shape)}")
        weights[key] = tensor.to(target_embedding)

    ids = torch.arange(config.draft_vocab_size)
    if config.draft_vocab_size != config.vocab_size:
        if "d2t" not in tensors or tensors["d2t"].shape != ids.shape:
            raise _damaged(name, "d2t is missing or of the wrong length")
        ids += tensors["d2t"].long()  # offsets, not ids
        if ids.min() < 0 or ids.max() >= config.vocab_size:
            raise _damaged(name, "d2t points outside the vocabulary")
        if "t2d" in tensors and not torch.equal(tensors["t2d"].nonzero().flatten(), ids):
            raise _damaged(name, "d2t and t2d disagree")
    return {**weights, "target_ids": ids.to(target_embedding.device)}


def _damaged(name: str, cause: str) -> HVDError:
    return HVDError(f"The EAGLE3 head {name} is damaged ({cause}); download it again.")


class Eagle3Head:
    """A row pairs a state with the *following* token. Its output is its children's state."""

    def __init__(
        self,
        config: HeadConfig,
        weights: Mapping[str, Tensor],
        make_linear: Callable[[Sequence[Tensor]], Linear] = side_by_side,
    ) -> None:
        self.config = config
        self.target_ids = weights["target_ids"]
        self._embedding = weights["embed_tokens"]
        self._norms = {key: weight for key, weight in weights.items() if "norm" in key}
        self._fc = make_linear([weights["fc"]])
        self._query = make_linear([weights[f"{_ATTENTION}.q_proj"]])
        self._key_value = make_linear([weights[f"{_ATTENTION}.{part}_proj"] for part in "kv"])
        self._output = make_linear([weights[f"{_ATTENTION}.o_proj"]])
        self._gate_up = make_linear([weights[f"{_MLP}.{part}_proj"] for part in ("gate", "up")])
        self._down = make_linear([weights[f"{_MLP}.down_proj"]])
        self._lm_head = make_linear([weights["lm_head"]])
        steps = torch.arange(0, config.head_dim, 2, device=self.target_ids.device)
        self._frequencies = 1 / config.rope_theta ** (steps.float() / config.head_dim)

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
