"""The model's answer, from any provider's response, whether it was logged whole or as a stream."""

import re
from typing import Any

from hvd_train.workloads.conversation import Message
from hvd_train.workloads.fields.messages import joined, normalise_message, normalise_messages
from hvd_train.workloads.rows import as_list, as_text, is_blank, structure_in

_RESPONSE_KEYS = {"choices", "candidates", "output", "content", "message", "body"}
_RESPONSE_MARKS = {"model", "object", "usage", "usageMetadata", "role", "status_code"}
_EVENT = re.compile(r"^data: ?(\{.*)", re.MULTILINE)


def open_response(value: Any) -> Any:
    """A response without its wrappers, and a stream as the response that it adds up to."""
    if isinstance(value, str):
        if value.lstrip().startswith(("data:", "event:")) and (events := _EVENT.findall(value)):
            stored = [structure_in(event) for event in events]
        else:
            stored = structure_in(value)
        # Any other JSON is what the model wrote.
        value = stored if _is_stream(stored) or _is_response(stored) else value
    if _is_stream(value):
        return _assembled([chunk for chunk in value if isinstance(chunk, dict)])
    if isinstance(value, dict):
        for key in ("body", "body_raw", "chunks", "events"):
            if not is_blank(value.get(key)):
                return open_response(value[key])
    return value


def read_answer(response: Any) -> list[Message]:
    """The messages that an opened response adds. An error object or a status adds none."""
    if isinstance(response, list):
        is_chat = all(
            isinstance(item, dict) and item.keys() & {"role", "type"} for item in response
        )
        if is_chat and all(
            item.get("type") in ("text", "thinking", "tool_use") for item in response
        ):
            return read_answer({"content": response}) if response else []
        return normalise_messages(response) if is_chat else []
    if not isinstance(response, dict):
        return [] if is_blank(response) else [{"role": "assistant", "content": as_text(response)}]
    if choices := as_list(response.get("choices") or response.get("candidates")):
        choice = choices[0] if isinstance(choices[0], dict) else {}
        return read_answer(choice.get("message") or choice.get("content") or choice.get("text"))
    if response.get("error") or response.get("status") == "failed":
        return []
    inner = response.get("output") or response.get("message")
    if isinstance(inner, list | dict):
        return read_answer(inner)
    if "output" not in response and response.keys() & {"content", "tool_calls", "parts"}:
        return normalise_message(response | {"role": response.get("role") or "assistant"})
    return []


def one_answer(response: Any) -> list[Message]:
    """As one message, if there is any. Results of a provider's own tools are not part of it."""
    pieces = [message for message in read_answer(response) if message["role"] == "assistant"]
    return pieces if len(pieces) < 2 else [joined(pieces)]


def _is_response(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return bool(keys & _RESPONSE_KEYS and keys & _RESPONSE_MARKS)


def _is_stream(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    return "choices" in first or first.get("type") in ("message_start", "response.created")


def _assembled(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    if any(chunk.get("error") for chunk in chunks):
        return {}
    if chunks[0].get("type") == "response.created":  # its last event repeats the whole
        return dict(next(each["response"] for each in reversed(chunks) if "response" in each))
    if chunks[0].get("type") == "message_start":
        blocks: dict[int, dict[str, Any]] = {}
        for chunk in chunks:
            if chunk.get("type") in ("content_block_start", "content_block_delta"):
                piece = chunk.get("content_block") or chunk["delta"]
                _add(blocks.setdefault(chunk["index"], {}), piece)
        for block in blocks.values():
            block["arguments"] = block.get("partial_json") or None
        return {**chunks[0]["message"], "content": list(blocks.values())}

    message: dict[str, Any] = {"content": ""}
    calls: dict[int, dict[str, Any]] = {}
    for choice in (choice for chunk in chunks for choice in chunk.get("choices") or ()):
        if not choice.get("index"):
            delta = dict(choice.get("delta") or {"content": choice.get("text")})
            for call in delta.pop("tool_calls", None) or ():
                _add(calls.setdefault(call.get("index", len(calls)), {}), call)
            _add(message, delta)
    return chunks[0] | {"choices": [{"message": message | {"tool_calls": list(calls.values())}}]}


def _add(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    """Text is appended. Names and ids, which some servers repeat in each chunk, are kept once."""
    for key, value in piece.items():
        if isinstance(value, dict):
            _add(whole.setdefault(key, {}), value)
        elif isinstance(value, str) and key not in ("id", "name", "role", "type"):
            whole[key] = whole.get(key, "") + value
        elif value and not whole.get(key):
            whole[key] = value
