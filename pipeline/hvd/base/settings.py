"""Settings that the pipeline's config and a bundle's manifest share."""

from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hvd.base.constants import LONGEST_DRAFT

Method = Literal["greedy", "drafter", "suffix", "frequency_hybrid", "hvd", "hvd_tree", "sv"]
METHODS: tuple[Method, ...] = get_args(Method)


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class CacheSettings(Settings):
    """The suffix cache. But for its size, the defaults are the paper's."""

    max_depth: int = Field(64, ge=2, le=LONGEST_DRAFT)
    max_draft_tokens: int = Field(64, ge=1, le=LONGEST_DRAFT)
    factor: float = Field(1.0, ge=0)
    offset: float = 0.0
    min_probability: float = Field(0.1, ge=0, le=1)
    max_tokens: int = Field(5_000_000, ge=0, le=100_000_000)


class DraftSettings(Settings):
    """The fallback drafter. A size left as None takes the drafter's default for the device."""

    model: str | None = None
    draft_tokens: int | None = Field(None, ge=1, le=LONGEST_DRAFT)
    # For an EAGLE3 head or a block drafter.
    depth: int | None = Field(None, ge=0, le=64)
    top_k: int | None = Field(None, ge=1, le=64)
    target_layers: list[int] | None = Field(None, min_length=1)
    rope_theta: float | None = Field(None, gt=0)


class CompanionSettings(Settings):
    """Speculative Verification's two small models."""

    drafter: str = Field(min_length=1)
    companion: str = Field(min_length=1)
    draft_tokens: int = Field(5, ge=1, le=32)


def first_problem(error: ValidationError) -> str:
    """The first failure of a validation, as `section.key: what is wrong`."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
