"""Chat messages and tool schemas, from their many stored forms into OpenAI's."""

from typing import Any

from hvd_train.workloads.conversation import Message, Tool, user_message
from hvd_train.workloads.rows import RowError, as_text, decoded, is_blank

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def is_role(value: Any) -> bool:
    return as_text(value).strip().lower() in _ROLES


def normalise_messages(value: Any) -> list[Message]:
    """OpenAI or ShareGPT messages, as a list or a JSON string."""
    value = decoded(value, "the list of messages")
    if not isinstance(value, list):
        raise RowError("the messages are not a list")
    messages = []
    for number, message in enumerate(value, 1):
        try:
            messages.append(normalise_message(message))
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
    return messages


def normalise_message(raw: Any) -> Message:
    if not isinstance(raw, dict):
        raise RowError("not an object with a role and content")
    raw = {key.strip().lower(): value for key, value in raw.items()}
    speaker = as_text(raw.get("role") or raw.get("from")).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"unknown role {speaker[:40]!r}")
    content = next(
        (raw[key] for key in ("content", "value", "text", "refusal") if raw.get(key) is not None),
        None,
    )
    calls = raw.get("tool_calls") or raw.get("function_call")
    if speaker == "function_call":  # ShareGPT stores the call as the turn's text
        content, calls = None, content
    elif not calls and not raw.keys() & {"content", "value", "text"} and "parts" in raw:
        content = raw["parts"]

    role = _ROLES[speaker]
    message: Message = {"role": role, "content": _content_text(content, role)}
    if calls and (calls := _as_list(decoded(calls, "a tool call"))):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    for key in ("tool_call_id", "name", "reasoning_content"):
        if not is_blank(raw.get(key)):
            message[key] = as_text(raw[key])
    if "reasoning_content" not in message and isinstance(raw.get("reasoning"), str):
        message["reasoning_content"] = raw["reasoning"]
    return message


def first_turn(turns: Any) -> list[Message]:
    """The opening of MT-Bench's or BFCL's `turns`; later ones need answers that the row lacks."""
    turns = decoded(turns, "turns")
    if not isinstance(turns, list) or not turns:
        raise RowError("turns is not a list of turns")
    if isinstance(turns[0], str):
        return [user_message(turns[0])]
    return normalise_messages(turns[0] if isinstance(turns[0], list) else turns)


def normalise_tools(value: Any) -> list[Tool] | None:
    """Tools in OpenAI's form or bare functions, as a list or a JSON string."""
    if is_blank(value):
        return None
    tools = _as_list(decoded(value, "the list of tools"))
    return [_tool(decoded(tool, "a tool")) for tool in tools] or None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _content_text(content: Any, role: str) -> str:
    if not isinstance(content, list | dict):
        return as_text(content)
    parts = _as_list(content)
    if role == "tool" and not all(isinstance(part, dict) and "type" in part for part in parts):
        return as_text(content)  # a result logged as data rather than as its JSON text
    return "\n".join(_part_text(part) for part in parts)


def _part_text(part: Any) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise RowError("a content part is not text")
    kind, text = part.get("type", "text"), part.get("text", part.get("refusal"))
    if kind not in _TEXT_PARTS or not isinstance(text, str):
        raise RowError(f"a content part of type {as_text(kind)[:40]!r} holds no text")
    return text


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} has no function name")
    return function


def _tool_call(call: Any) -> dict[str, Any]:
    function = _function(call, "a tool call")
    arguments = as_text(function.get("arguments", function.get("args"))) or "{}"
    identity = {} if call.get("id") is None else {"id": as_text(call["id"])}
    return identity | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool(tool: Any) -> Tool:
    function = {key: value for key, value in _function(tool, "a tool").items() if key != "type"}
    if "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        function["parameters"] = decoded(function["parameters"], "a tool's parameters")
    return {"type": "function", "function": function}
