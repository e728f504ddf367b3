"""Reads a block drafter's config.json, in the published layouts or that of `speculators`."""

import re
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from hvd.base.constants import LARGEST_TREE
from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings
from hvd.drafters.config import FeatureConfig, first_layers, layer_fields
from hvd.drafters.weights import read_fields
from hvd.targets.loading import loading

_DFLASH, _DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"
_NAMES = (_DFLASH, _DSPARK, "DSparkDraftModel")


class BlockConfig(FeatureConfig):
    KIND = "block drafter"

    num_hidden_layers: PositiveInt
    block_size: int = Field(ge=2, lt=LARGEST_TREE)  # the root, then masks
    mask_token_id: NonNegativeInt
    target_layers: list[PositiveInt] = Field(min_length=1)  # whose inputs it reads
    num_target_layers: PositiveInt | None = None
    sample_from_anchor: bool = False  # each row predicts the next token, and not its own
    # DSpark's:
    markov_rank: NonNegativeInt = 0
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        return self

    @property
    def draft_tokens(self) -> int:
        return self.block_size - (not self.sample_from_anchor)

    @classmethod
    def parse(cls, name: str, fields: dict[str, Any], settings: DraftSettings) -> Self:
        layer = layer_fields(fields)
        given = {**fields, **(fields.get("dflash_config") or {})}
        is_speculators, names = layer is not fields, given.get("architectures") or [_DFLASH]
        kinds = layer.get("layer_types") or ()
        unsupported = {
            f"the architecture {names[0]}": not is_speculators and names[0] not in _NAMES,
            f"layers of {layer.get('model_type')}": layer.get("model_type")
            not in (None, "qwen3", "llama"),
            "only the last hidden state": given.get("use_aux_hidden_state") is False,
            "a sliding window": given.get("use_swa") or "sliding_attention" in kinds,
            "causal attention": given.get("causal") or given.get("is_causal"),
            "scaled values": given.get("attention_value_scale") not in (None, 1),
            "interleaved RoPE": given.get("is_neox_style") is False,
            "a gated or recurrent Markov head": given.get("markov_head_type")
            not in (None, "vanilla"),
        }
        layers = first_layers(
            (settings.target_layers, False),
            (given.get("aux_hidden_state_layer_ids"), False),
            (given.get("eagle_aux_hidden_state_layer_ids"), False),
            (given.get("target_layer_ids"), True),
            (given.get("dspark_target_layer_ids"), True),
        )
        is_dspark = bool(given.get("markov_rank")) and not is_speculators
        return cls.checked(
            name,
            {**given, **({"transformer_layer_config": layer} if is_speculators else {})},
            unsupported,
            target_layers=layers,
            sample_from_anchor=given.get("sample_from_anchor", is_dspark),
            rope_theta=settings.rope_theta,
        )

    def spelled_out(self) -> dict[str, Any]:
        """The published config.json, which leaves no reader, vLLM included, a default to choose."""
        nested = {
            "mask_token_id": self.mask_token_id,
            "target_layer_ids": [layer - 1 for layer in self.target_layers],
        }
        return {
            "architectures": [_DSPARK if self.markov_rank else _DFLASH],
            "model_type": "qwen3",
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            "layer_types": ["full_attention"] * self.num_hidden_layers,
            **self.model_dump(exclude={"target_layers"}),
            "dflash_config": nested,
        }

    def check_target(self, name: str, target: Any) -> list[int]:
        """Refuses another target than its own. Returns the layers whose inputs it reads."""
        self.refuse_other_target(name, target, self.num_target_layers)
        layers = self.target_layers
        if max(layers) > (count := target.num_hidden_layers) or len(set(layers)) < len(layers):
            raise HVDError(
                f"The {self.KIND} {name} reads layers {layers}, but the target has {count}; "
                "use the drafter's own target."
            )
        return layers


def read_block_config(name: str, settings: DraftSettings) -> BlockConfig | None:
    """None if `name` is anything else."""
    fields = read_fields(name)
    with loading("drafter", name):
        if kind := fields.get("speculators_model_type"):
            is_block = kind in ("dflash", "dspark")
        else:
            is_block = bool(re.search("dflash|dspark", str(fields.get("architectures")).lower()))
        return BlockConfig.parse(name, fields, settings) if is_block else None
