"""Reads a head's config.json, in the published layout or that of `speculators`."""

from typing import Any, Self

from torch import Tensor

from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings
from hvd.drafters.config import FeatureConfig, first_layers, layer_fields
from hvd.drafters.weights import read_fields, read_tensors
from hvd.targets.loading import loading

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_QWEN3_HEAD = "Eagle3Qwen3ForCausalLM"


class HeadConfig(FeatureConfig):
    KIND = "EAGLE3 head"

    qk_norm: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    target_layers: list[int] | None = None  # whose inputs it reads

    @classmethod
    def parse(cls, name: str, fields: dict[str, Any], settings: DraftSettings) -> Self:
        layer, nested = layer_fields(fields), fields.get("eagle_config") or {}
        is_speculators, kinds = layer is not fields, layer.get("layer_types") or ()
        unsupported = {
            "more than one layer": layer.get("num_hidden_layers", 1) != 1,
            "only the last hidden state": nested.get("use_aux_hidden_state") is False,
            "a sliding window": is_speculators and "sliding_attention" in kinds,
        }
        # In vLLM's order. It overlooks SpecForge's key, the last, unless that is spelled out.
        layers = first_layers(
            (settings.target_layers, False),
            (fields.get(_LAYER_IDS), False),
            (fields.get("target_layer_ids"), True),
            (nested.get("layer_ids"), False),
            (nested.get(_LAYER_IDS), True),
        )
        return cls.checked(
            name,
            fields,
            unsupported,
            norm_before_residual=fields.get("norm_before_residual", is_speculators),
            norm_before_fc=nested.get("norm_before_fc", fields.get("norm_before_fc")),
            rope_theta=settings.rope_theta,
            qk_norm=_is_qwen3(fields, layer),
            target_layers=layers,
        )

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
        self.refuse_other_target(name, target)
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


def default_layers(count: int) -> list[int]:
    """A low, a middle and a high layer. A target too shallow for the usual rule gets its ends."""
    return [2, count // 2, count - 3] if count >= 7 else [0, count // 2, count - 1]


def read_head_config(name: str, settings: DraftSettings) -> HeadConfig | None:
    """None if `name` is an ordinary model."""
    fields = read_fields(name)
    with loading("drafter", name):
        kind = fields.get("speculators_model_type")
        if kind not in (None, "eagle3"):
            raise HVDError(
                f"The drafter {name} is of the kind {kind}; use EAGLE3, DFlash or DSpark."
            )
        is_named = "eagle3" in str(fields.get("architectures")).lower()
        is_one_layer = fields.get("num_hidden_layers") == 1
        if kind or is_named or "draft_vocab_size" in fields or (is_one_layer and _has_fc(name)):
            return HeadConfig.parse(name, fields, settings)
    return None


def read_head_tensors(name: str) -> dict[str, Tensor]:
    return {key.replace("layers.0.", "midlayer."): it for key, it in read_tensors(name).items()}


def _has_fc(name: str) -> bool:
    return "fc.weight" in read_tensors(name)
