"""What a caller may ask of one request."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Self, TypedDict

from pydantic import BaseModel, Field, ValidationError, field_validator

from hvd.base.errors import HVDError
from hvd.base.settings import Settings, first_problem
from hvd.requests.rules import Decoding
from hvd.requests.schema import Schema


class Keywords(TypedDict, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: str | Sequence[Mapping[str, Any]] | None
    prediction: str | Sequence[int] | Mapping[str, Any] | None
    json_schema: str | Mapping[str, Any] | type[BaseModel] | None


class Options(Settings):
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    seed: int | None = Field(None, ge=0, lt=2**63)
    stop: list[Annotated[str, Field(min_length=1)]] | None = None
    tools: list[dict[str, Any]] | None = None
    prediction: Any = None  # checked where it is encoded
    json_schema: dict[str, Any] | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        if unknown := keywords.keys() - cls.model_fields.keys():
            raise HVDError(f"Unknown option {min(unknown)}; use {', '.join(cls.model_fields)}.")
        try:
            return cls.model_validate(keywords)
        except ValidationError as error:
            raise HVDError(f"Bad option {first_problem(error)}.") from None

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.temperature, self.top_k, self.top_p, self.seed, self.stop or ())

    @cached_property
    def checked_schema(self) -> Schema | None:
        return None if self.json_schema is None else Schema(self.json_schema)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools", "json_schema", mode="before")
    @classmethod
    def _from_json(cls, given: object) -> object:
        if isinstance(given, type) and issubclass(given, BaseModel):
            return given.model_json_schema()
        return json.loads(given) if isinstance(given, str) else given
