"""Reads a head's config.json, in the published layout or that of `speculators`."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError, model_validator
from transformers.utils.hub import cached_file

from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings, first_problem
from hvd.drafters.eagle3.weights import read_tensors
from hvd.targets.loading import loading

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_QWEN3_HEAD = "Eagle3Qwen3ForCausalLM"
FORMAT_KEY, FORMAT_VERSION = "hvd_format_version", 1  # of the heads that hvd-train writes


class HeadConfig(BaseModel):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    target_hidden_size: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10_000.0
    qk_norm: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    target_layers: list[int] | None = None  # whose inputs it reads
    target_model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, fields: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in fields.items() if value is not None}
        hidden, heads = given.get("hidden_size"), given.get("num_attention_heads")
        is_divisible = isinstance(hidden, int) and isinstance(heads, int) and heads > 0
        defaults = {
            "num_key_value_heads": heads,
            "head_dim": hidden // heads if hidden and heads and is_divisible else None,
            "draft_vocab_size": given.get("vocab_size"),
            "target_hidden_size": hidden,
        }
        return {**defaults, **given}

    @classmethod
    def parse(cls, name: str, fields: dict[str, Any], settings: DraftSettings) -> Self:
        layer = fields.get("transformer_layer_config") or fields
        rope = {**(layer.get("rope_scaling") or {}), **(layer.get("rope_parameters") or {})}
        _refuse_unsupported(name, fields, layer, rope)
        nested, is_speculators = fields.get("eagle_config") or {}, layer is not fields
        verifier = (fields.get("speculators_config") or {}).get("verifier") or {}
        merged = {
            **layer,
            **fields,
            "norm_before_residual": fields.get("norm_before_residual", is_speculators),
            "norm_before_fc": nested.get("norm_before_fc", fields.get("norm_before_fc")),
            "rope_theta": settings.rope_theta or layer.get("rope_theta") or rope.get("rope_theta"),
            "qk_norm": _is_qwen3(fields, layer),
            "target_layers": settings.target_layers or _named_layers(fields, nested),
            "target_model": verifier.get("name_or_path") or fields.get("target_model"),
        }
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            raise HVDError(
                f"The EAGLE3 head {name} has a bad config.json ({first_problem(error)}); "
                "download it again."
            ) from error

    def spelled_out(self) -> dict[str, Any]:
        """A config.json that leaves no reader, vLLM included, a default to choose."""
        family = "qwen3" if self.qk_norm else "llama"
        return {
            "architectures": [_QWEN3_HEAD if self.qk_norm else "LlamaForCausalLMEagle3"],
            "model_type": family,
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            **self.model_dump(exclude={"target_layers", "qk_norm"}),
            _LAYER_IDS: self.target_layers,
        }

    def check_target(self, name: str, target: Any) -> list[int]:
        """Refuses another target than the head's own. Returns the layers whose inputs it reads."""
        faults = [
            f"{key} {ours}, not {theirs}"
            for key, ours, theirs in (
                ("hidden size", self.target_hidden_size, target.hidden_size),
                ("vocabulary", self.vocab_size, target.vocab_size),
            )
            if ours != theirs
        ]
        ours, theirs = _hub_name(self.target_model), _hub_name(target.name_or_path)
        if ours and theirs and ours != theirs:
            faults.append("another name")
        if faults:
            raise HVDError(
                f"The EAGLE3 head {name} is for {self.target_model or 'another target'} "
                f"({'; '.join(faults)}), and not for {target.name_or_path or 'this model'}; "
                "use that model's own head, or train one with drafter.train."
            )
        count = target.num_hidden_layers
        layers = self.target_layers or default_layers(count)
        if len(layers) != 3 or not all(0 <= layer < count for layer in layers):
            raise HVDError(
                f"The EAGLE3 head {name} reads layers {layers}, but the target has {count}; "
                "use the head's own target, or set three drafter.target_layers."
            )
        return layers


def _is_qwen3(fields: dict[str, Any], layer: dict[str, Any]) -> bool:
    """Whether its queries and keys are normalised. Most heads for Qwen3 are Llama layers."""
    if layer is not fields:
        return layer.get("model_type") == "qwen3"
    return fields.get("architectures") in ([_QWEN3_HEAD], ["Qwen3ForCausalLM"])


def _named_layers(fields: dict[str, Any], nested: dict[str, Any]) -> Any:
    """In vLLM's order. It overlooks SpecForge's key, the last, unless that is spelled out."""
    for ids, names_outputs in (
        (fields.get(_LAYER_IDS), False),
        (fields.get("target_layer_ids"), True),
        (nested.get("layer_ids"), False),
        (nested.get(_LAYER_IDS), True),
    ):
        if ids:
            is_list = isinstance(ids, list) and all(isinstance(number, int) for number in ids)
            return [number + names_outputs for number in ids] if is_list else ids
    return None


def default_layers(count: int) -> list[int]:
    """A low, a middle and a high layer. A target too shallow for the usual rule gets its ends."""
    return [2, count // 2, count - 3] if count >= 7 else [0, count // 2, count - 1]


def read_head_config(name: str, settings: DraftSettings) -> HeadConfig | None:
    """None if `name` is an ordinary model."""
    with loading("drafter", name):
        fields = json.loads(Path(str(cached_file(name, "config.json"))).read_bytes())
        kind = fields.get("speculators_model_type")
        if kind not in (None, "eagle3"):
            raise HVDError(f"The drafter {name} is of the kind {kind}; use an EAGLE3 head.")
        is_named = "eagle3" in str(fields.get("architectures")).lower()
        is_one_layer = fields.get("num_hidden_layers") == 1
        if kind or is_named or "draft_vocab_size" in fields or (is_one_layer and _has_fc(name)):
            return HeadConfig.parse(name, fields, settings)
    return None


def _has_fc(name: str) -> bool:
    return "fc.weight" in read_tensors(name)


def _refuse_unsupported(
    name: str, fields: dict[str, Any], layer: dict[str, Any], rope: dict[str, Any]
) -> None:
    if fields.get(FORMAT_KEY, 0) > FORMAT_VERSION:
        raise HVDError(f"The EAGLE3 head {name} has a newer format; upgrade hvd.")
    partial = rope.get("partial_rotary_factor") or layer.get("partial_rotary_factor") or 1
    unsupported = {
        "more than one layer": layer.get("num_hidden_layers", 1) != 1,
        "only the last hidden state": (fields.get("eagle_config") or {}).get("use_aux_hidden_state")
        is False,
        "scaled logits": fields.get("logit_scale") not in (None, 1),
        "RoPE scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
        "partial RoPE": partial != 1,
        "an activation other than SiLU": layer.get("hidden_act", "silu") != "silu",
        "biases": layer.get("attention_bias") or layer.get("mlp_bias"),
        "a sliding window": layer is not fields
        and "sliding_attention" in (layer.get("layer_types") or ()),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise HVDError(f"The EAGLE3 head {name} uses {feature}; choose a head without.")


def _hub_name(name: str | None) -> str | None:
    """Without its owner, so that mirrors match. A folder's name says nothing about its model."""
    if not name or name.count("/") != 1 or name.startswith((".", "/")) or Path(name).exists():
        return None
    return name.partition("/")[2].lower().removeprefix("meta-")
