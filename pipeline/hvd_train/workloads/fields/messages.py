"""Chat messages and tool schemas, from their many stored forms into OpenAI's chat form."""

from collections.abc import Iterable
from typing import Any

from hvd_train.workloads.conversation import Message, Tool, user_message
from hvd_train.workloads.rows import RowError, as_list, as_text, decoded, is_blank

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking", "compaction")
_TEXTLESS_ITEMS = ("item_reference", "mcp_list_tools")
_CALL_ENDINGS = ("tool_use", "_call")
_RESULT_ENDINGS = ("tool_result", "_call_output", "_call_response")
_MEDIA = ("image", "screenshot", "audio", "video", "document", "file", "blob", "uri", "binary")
# Gemini's parts have no type: each has one of these keys.
_GEMINI_PARTS = {
    **dict.fromkeys(("functionCall", "function_call"), "tool_call"),
    **dict.fromkeys(("functionResponse", "function_response"), "tool_result"),
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "file"),
}
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")


def is_role(value: Any) -> bool:
    return as_text(value).strip().lower() in _ROLES


def normalise_messages(value: Any) -> list[Message]:
    """Messages or the Responses API's items, as a list or a JSON string."""
    value = decoded(value, "the list of messages")
    if not isinstance(value, list):
        raise RowError("the messages are not a list")
    messages: list[Message] = []
    for number, raw in enumerate(value, 1):
        if _first(raw, "type") in _TEXTLESS_ITEMS:
            continue
        try:
            found = normalise_message(raw)
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
        # The Responses API writes one answer as several items.
        if _is_item(raw) and {each["role"] for each in messages[-1:] + found} == {"assistant"}:
            messages[-1:] = [joined(messages[-1:] + found)]
        else:
            messages += found
    return messages


def normalise_message(raw: Any) -> list[Message]:
    """Several messages where it holds tools' results, as each of those is a message."""
    if not isinstance(raw, dict):
        raise RowError("not an object with a role and content")
    if isinstance(raw.get("additional_kwargs"), dict):  # LangChain
        raw = raw["additional_kwargs"] | {key: value for key, value in raw.items() if value != []}
    raw = {key.strip().lower(): value for key, value in raw.items()}
    speaker = as_text(raw.get("role") or raw.get("from")).strip().lower()
    if not speaker and _is_item(raw):
        return _from_parts("assistant", [raw])
    if (speaker := speaker or as_text(raw.get("type"))) not in _ROLES:
        raise RowError(f"unknown role {speaker[:40]!r}")
    content = _first(raw, "content", "value", "text", "refusal", "parts")
    calls = raw.get("tool_calls") or raw.get("function_call")
    if speaker == "function_call":  # ShareGPT stores the call as the turn's text
        content, calls = None, content

    role = _ROLES[speaker]
    parts = as_list(content) if isinstance(content, list | dict) else [as_text(content)]
    if role == "tool" and not _are_parts(parts):
        parts = [as_text(content)]  # a result logged as data rather than as its JSON text
    messages = _from_parts(role, parts)
    own = messages[0] if role == "assistant" else messages[-1]
    if calls and not own.get("tool_calls") and (calls := as_list(decoded(calls, "a tool call"))):
        own["tool_calls"] = [_tool_call(call) for call in calls]
    call_id = raw.get("tool_call_id") or next(iter(as_list(raw.get("tool_call_ids"))), None)
    fields = {"tool_call_id": call_id, "name": raw.get("name")}
    own |= {key: as_text(value) for key, value in fields.items() if not is_blank(value)}
    names = ("reasoning_content", "reasoning", "thinking", "thinking_blocks", "reasoning_details")
    if reasoning := next(filter(None, (_reasoning(raw.get(name)) for name in names)), None):
        own["reasoning_content"] = reasoning
    return messages


def joined(pieces: Iterable[Message]) -> Message:
    """One answer, from the assistant messages that a log has cut it into."""
    answer: Message = {"role": "assistant", "content": ""}
    for piece in pieces:
        for key in ("content", "reasoning_content"):
            if not is_blank(piece.get(key)):
                answer[key] = "\n".join(filter(None, [answer.get(key), piece[key]]))
        if "is_cut" in piece:
            answer["is_cut"] = True
        if "tool_calls" in piece:
            answer["tool_calls"] = answer.get("tool_calls", []) + piece["tool_calls"]
    return answer


def system_messages(value: Any) -> list[Message]:
    """A system prompt that is stored beside the messages, as text or as parts."""
    if is_blank(value):
        return []
    is_message = isinstance(value, dict) and "parts" in value
    return normalise_message({"role": "system", "content": value["parts"] if is_message else value})


def first_turn(turns: Any) -> list[Message]:
    """The opening of MT-Bench's or BFCL's `turns`; later ones need answers that the row lacks."""
    turns = decoded(turns, "turns")
    if not isinstance(turns, list) or not turns:
        raise RowError("turns is not a list of turns")
    if isinstance(turns[0], str):
        return [user_message(turns[0])]
    return normalise_messages(turns[0] if isinstance(turns[0], list) else turns)


def normalise_tools(value: Any) -> list[Tool] | None:
    """Tools in any provider's form or bare functions, as a list or a JSON string."""
    if is_blank(value):
        return None
    tools = []
    for entry in as_list(decoded(value, "the list of tools")):
        entry = decoded(entry, "a tool")
        declared = _first(entry, "functionDeclarations", "function_declarations")
        if isinstance(entry, dict) and list(entry.values()) == [
            {}
        ]:  # Gemini's {"googleSearch": {}}
            entry = {"name": next(iter(entry))}
        tools += [_tool(tool) for tool in declared or [entry]]
    return tools or None


def _first(value: Any, *keys: str) -> Any:
    present = (value.get(key) for key in keys) if isinstance(value, dict) else ()
    return next((item for item in present if item is not None), None)


def _is_item(raw: dict[str, Any]) -> bool:
    kind = as_text(raw.get("type"))
    return kind in ("message", *_REASONING_PARTS) or kind.endswith(_CALL_ENDINGS + _RESULT_ENDINGS)


def _kind(part: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A content part's type, and the object that holds its fields."""
    if "type" in part:
        return as_text(part["type"]).replace("-", "_"), part
    for key, kind in _GEMINI_PARTS.items():
        if isinstance(part.get(key), dict):
            return kind, part[key]
    return "thinking" if part.get("thought") else "text", part


def _are_parts(values: list[Any]) -> bool:
    def is_part(value: Any) -> bool:
        kind = _kind(value)[0] if isinstance(value, dict) else ""
        if kind in _TEXT_PARTS:
            return "type" in value
        return kind.endswith(_RESULT_ENDINGS) or any(name in kind for name in _MEDIA)

    return all(map(is_part, values))


def _from_parts(role: str, parts: list[Any]) -> list[Message]:
    texts, thoughts, calls, results = [], [], [], []
    for part in parts:
        if not isinstance(part, dict | str):
            raise RowError("a content part is not text")
        kind, part = ("text", {"text": part}) if isinstance(part, str) else _kind(part)
        text = _first(part, "text", "content", "refusal")
        if kind in _TEXT_PARTS and isinstance(text, str):
            texts.append(text)
        elif kind in _REASONING_PARTS:
            thoughts.append(_reasoning(part))
        elif kind.endswith(_CALL_ENDINGS):
            calls.append(_tool_call(part))
        elif kind.endswith(_RESULT_ENDINGS):
            results.append(_tool_result(part))
        elif medium := next((name for name in _MEDIA if name in kind), None):
            media_type = _first(part, "modality", "mime_type", "mimeType", "media_type")
            is_image = medium in ("image", "screenshot") or as_text(media_type).startswith("image")
            texts.append("[image]" if is_image else "[file]")
        else:
            raise RowError(f"a content part of type {kind[:40]!r} holds no text")

    reasoning = "\n".join(filter(None, thoughts))
    # Templates for vision models act on a key called `images`.
    images = texts.count("[image]")
    extras = {"tool_calls": calls, "reasoning_content": reasoning, "placeholders": images}
    # Citations cut an answer into parts in the middle of its sentences.
    seam = "" if any(_first(part, "citations") for part in parts) else "\n"
    own = {"role": role, "content": seam.join(texts)} | {k: v for k, v in extras.items() if v}
    if results and not (texts or calls or reasoning):
        return results
    return [own, *results] if role == "assistant" else [*results, own]


def _reasoning(value: Any) -> str:
    """The readable text of reasoning. What is encrypted or redacted has none."""
    if isinstance(value, dict):
        found = (_reasoning(value.get(key)) for key in ("thinking", "text", "content", "summary"))
        return next(filter(None, found), "")
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_reasoning, value)))
    return value if isinstance(value, str) and not value.isspace() else ""


def _tool_result(part: dict[str, Any]) -> Message:
    content = _first(part, "content", "output", "result", "response")
    call_id = _first(part, "tool_use_id", "call_id", "tool_call_id", "toolCallId", "id")
    result = {"content": content, "tool_call_id": call_id, "name": part.get("name")}
    return normalise_message({"role": "tool"} | result)[-1]


def _function(entry: Any, what: str) -> dict[str, Any]:
    function = _first(entry, "function", "custom") or entry
    if isinstance(function, dict):
        # A provider's own tool, such as web_search, is known by its type alone.
        name = _first(function, "name", "toolName") or as_text(function.get("type"))
        if isinstance(name, str) and name not in ("", "function", "function_call", "tool_call"):
            return {**function, "name": name if "name" in function else name.removesuffix("_call")}
    raise RowError(f"{what} has no function name")


def _tool_call(call: Any) -> dict[str, Any]:
    function = _function(call, "a tool call")
    arguments = _first(function, "arguments", "args", "input", "action")
    if as_text(call.get("type")).startswith("custom"):  # raw text, where templates need an object
        arguments = {"input": arguments}
    call_id = _first(call, "call_id", "id", "toolCallId")
    return ({} if call_id is None else {"id": as_text(call_id)}) | {
        "type": "function",
        "function": {"name": function["name"], "arguments": as_text(arguments) or "{}"},
    }


def _tool(tool: Any) -> Tool:
    function = _function(tool, "a tool")
    function = {key: value for key, value in function.items() if key != "type"}
    for key in function.keys() & _SCHEMA_KEYS:
        function["parameters"] = function.pop(key)
    if "parameters" in function:
        function["parameters"] = decoded(function["parameters"], "a tool's parameters")
    return {"type": "function", "function": function}
