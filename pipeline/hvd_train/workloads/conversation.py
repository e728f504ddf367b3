"""What reading a workload yields."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """One prompt or logged exchange, in OpenAI's chat form with text-only content."""

    source: str  # "file:line" or "name row 12"
    messages: list[Message]  # a logged response is the final assistant message
    tools: list[Tool] | None = None
    group: str | None = None  # equal values stay on one side of the split
    time: float | None = None  # epoch seconds
    context: str | None = None  # the part of the last user message that may be cut to fit


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be used. The caller decides whether that is fatal."""

    source: str
    reason: str


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}
