"""What the configs of all drafters that read the target's hidden states have in common."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from hvd.base.errors import HVDError
from hvd.base.settings import first_problem


class FeatureConfig(BaseModel):
    KIND: ClassVar[str]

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
    def checked(
        cls, name: str, fields: dict[str, Any], unsupported: dict[str, Any], **own: Any
    ) -> Self:
        """`fields` are in the published layout or that of `speculators`, and `own` replace them."""
        layer = layer_fields(fields)
        rope = {**(layer.get("rope_scaling") or {}), **(layer.get("rope_parameters") or {})}
        partial = rope.get("partial_rotary_factor") or layer.get("partial_rotary_factor") or 1
        unsupported = unsupported | {
            "scaled logits": fields.get("logit_scale") not in (None, 1),
            "RoPE scaling": rope.get("rope_type", rope.get("type", "default")) != "default",
            "partial RoPE": partial != 1,
            "an activation other than SiLU": layer.get("hidden_act", "silu") != "silu",
            "biases": layer.get("attention_bias") or layer.get("mlp_bias"),
        }
        for feature, is_used in unsupported.items():
            if is_used:
                raise HVDError(f"The {cls.KIND} {name} uses {feature}; choose one without.")
        verifier = (fields.get("speculators_config") or {}).get("verifier") or {}
        theta = own.pop("rope_theta", None) or layer.get("rope_theta") or rope.get("rope_theta")
        target = verifier.get("name_or_path") or fields.get("target_model")
        try:
            return cls(**{**layer, **fields, **own, "rope_theta": theta, "target_model": target})
        except ValidationError as error:
            raise HVDError(
                f"The {cls.KIND} {name} has a bad config.json ({first_problem(error)}); "
                "download it again."
            ) from error

    def refuse_other_target(self, name: str, target: Any, layers: int | None = None) -> None:
        faults = [
            f"{key} {ours}, not {theirs}"
            for key, ours, theirs in (
                ("hidden size", self.target_hidden_size, target.hidden_size),
                ("vocabulary", self.vocab_size, target.vocab_size),
                ("layers", layers, target.num_hidden_layers),
            )
            if ours not in (None, theirs)
        ]
        ours, theirs = _hub_name(self.target_model), _hub_name(target.name_or_path)
        if ours and theirs and ours != theirs:
            faults.append("another name")
        if faults:
            raise HVDError(
                f"The {self.KIND} {name} is for {self.target_model or 'another target'} "
                f"({'; '.join(faults)}), and not for {target.name_or_path or 'this model'}; "
                "use that model's own drafter, or train one with drafter.train."
            )


def layer_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The layout of `speculators` nests them."""
    return fields.get("transformer_layer_config") or fields


def first_layers(*conventions: tuple[Any, bool]) -> Any:
    """The first ids that are given, as layers' inputs. Each comes with whether it names outputs."""
    for ids, names_outputs in conventions:
        if ids:
            with suppress(ValidationError):  # the config's own check then names the fault
                ids = [it + names_outputs for it in TypeAdapter(list[int]).validate_python(ids)]
            return ids
    return None


def _hub_name(name: str | None) -> str | None:
    """Without its owner, so that mirrors match. A folder's name says nothing about its model."""
    if not name or name.count("/") != 1 or name.startswith((".", "/")) or Path(name).exists():
        return None
    return name.partition("/")[2].lower().removeprefix("meta-")
