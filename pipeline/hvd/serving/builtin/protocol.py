"""The requests of OpenAI's API, as far as the server can honour them, and its errors."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from hvd.base.errors import first_line
from hvd.base.settings import first_problem
from hvd.serving.builtin.errors import ApiError

MOST_CHOICES = 128
_MOST_LOGPROBS = 20

StopString = Annotated[str, Field(min_length=1, max_length=256)]


class _Part(BaseModel):
    """Clients add fields of their own to these, and templates may read them."""

    model_config = ConfigDict(extra="allow")


class TextPart(_Part):
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, part: Any) -> Any:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind == "refusal":
            return {"text": part.get("refusal")}
        if kind != "text":
            raise ValueError(f"this server takes only text, and no {kind}")
        return part


class CalledFunction(_Part):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(_Part):
    function: CalledFunction


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | None = None
    tool_calls: list[ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"text": content}] if isinstance(content, str) else content

    def as_turn(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content or ()),
        }


class Function(_Part):
    name: str = Field(min_length=1)
    parameters: dict[str, Any] | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class JsonSchema(_Part):
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")  # as llama-server takes it

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.schema_
        return self.schema_ if self.type == "json_object" else None


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(BaseModel, extra="forbid", allow_inf_nan=False):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: list[StopString] = Field([], max_length=16)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None
    prediction: Any = None  # checked where it is encoded
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    # These only label a call.
    session_id: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    metadata: dict[str, Any] = {}
    user: str | None = None
    safety_identifier: str | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"

    @property
    def session(self) -> str | None:
        named = self.session_id or self.metadata.get("session_id")
        return str(named) if named else None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        stops = [stop] if isinstance(stop, str) else stop
        return [it for it in stops if it != ""] if isinstance(stops, list) else stops

    @classmethod
    def read(cls, data: bytes) -> Self:
        """A null stands for an option that is not given."""
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"The body is not JSON ({first_line(error)}).") from None
        if not isinstance(fields, dict):
            raise ApiError("The body is not a JSON object.")
        try:
            return cls.model_validate({key: it for key, it in fields.items() if it is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(next(iter(problem["loc"]), "")) or None
            if problem["type"] == "extra_forbidden":
                message = (
                    f"This server cannot honour {'.'.join(map(str, problem['loc']))}; remove it."
                )
                raise ApiError(message, name, code="unsupported_parameter") from None
            raise ApiError(f"Bad option {first_problem(error)}.", name) from None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)
    chat_template_kwargs: dict[str, bool | int | str] = {}
    reasoning_effort: str | None = None
    verbosity: Literal["medium"] = "medium"
    modalities: list[Literal["text"]] = []

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """They stay as they came, since a template prints their keys in that order."""
        for tool in tools:
            Tool.model_validate(tool)
        return tools


class CompletionBody(Body):
    prompt: list[str] | list[list[StrictInt]] = Field(min_length=1, max_length=MOST_CHOICES)
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> object:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_ids else prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, count: object) -> object:
        return None if count is False else count
