"""Recognising the layout of a user's row, and making it a conversation."""

from string import Formatter
from typing import Any

from hvd.base.errors import HVDError
from hvd_train.common.workload import Workload, format_columns
from hvd_train.workloads.conversation import Conversation, Message, Tool, user_message
from hvd_train.workloads.messages import (
    first_turn,
    is_role,
    normalise_message,
    normalise_messages,
    normalise_tools,
)
from hvd_train.workloads.rows import MissingColumn, Row, RowError, as_text, decoded, fold, listed

CHAT_COLUMNS = ("messages", "conversations", "conversation", "traj", "trajectory", "chat", "turns")
PROMPT_COLUMNS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "problem",
    "user_prompt",
    "prompt_text",
    "user_message",
    "input",
    "text",
    "content",
    "message",
)
REQUEST_COLUMNS = ("body", "request")
SYSTEM_COLUMNS = ("system", "system_prompt", "instructions")
RESPONSE_COLUMNS = ("response", "completion", "output", "answer")
TOOL_COLUMNS = ("tools", "functions")
_CURE = "set the workload's column or format, or call the column prompt"


def prompt_columns(workload: Workload) -> list[str]:
    """The names under which this workload's prompt may stand."""
    if workload.format:
        return format_columns(workload.format)
    if workload.column:
        return [workload.column]
    return [*CHAT_COLUMNS, *PROMPT_COLUMNS, *REQUEST_COLUMNS]


def open_request(row: Row) -> Row:
    """A batch file or a proxy's log keeps the request one level down: lift its fields."""
    for key in row.filled(REQUEST_COLUMNS):
        request = _structure_in(row.values[key])
        if isinstance(request, dict) and Row("", request).present(CHAT_COLUMNS + PROMPT_COLUMNS):
            outer = {name: value for name, value in row.values.items() if name != key}
            return open_request(Row(row.source, outer | request))
    return row


def read_conversation(
    row: Row, workload: Workload, shared_tools: list[Tool] | None
) -> Conversation:
    if workload.format:
        messages = [user_message(_fill(workload.format, row))]
        used = row.present(format_columns(workload.format))
    elif workload.column:
        row.require(workload.column, cure="correct the workload's column")
        used = row.present([workload.column])
        messages = _column_messages(row, used[0])
    else:
        used = _recognise(row)
        if len(used) == 1:
            messages = _column_messages(row, used[0])
        else:
            messages = [user_message("\n\n".join(row.text(key) for key in used))]

    if not workload.format and row.find("instruction") in used:
        messages = _history(row) + messages
    rest = Row(row.source, {key: value for key, value in row.values.items() if key not in used})
    system = rest.first(*SYSTEM_COLUMNS)
    if system is not None and all(message["role"] != "system" for message in messages):
        messages.insert(0, normalise_message({"role": "system", "content": system}))
    if messages and messages[-1]["role"] != "assistant":
        messages += _logged_response(rest.first(*RESPONSE_COLUMNS))
    if workload.tools and not workload.tools_file:
        tools = row.require(workload.tools, cure="correct the workload's tools")
    else:
        tools = rest.first(*TOOL_COLUMNS)
    return Conversation(row.source, messages, normalise_tools(tools) or shared_tools)


def _recognise(row: Row) -> list[str]:
    """The columns that make up the prompt: one, or the parts of an Alpaca row."""
    # A number under `turns` or an id under `conversation` is no chat.
    chats = [key for key in row.filled(CHAT_COLUMNS) if _looks_like_list(row.values[key])]
    candidates = chats or row.filled(PROMPT_COLUMNS)
    if not chats and row.present(["instruction"]):
        # Alpaca's `text` repeats the whole row, answer included.
        parts = row.filled(["instruction", "context", "input"])
        if set(candidates) <= {*parts, row.find("text")}:
            row.text("instruction")
            return parts
    if candidates and not chats:
        candidates += row.filled(["context"])  # dropping it would change the prompt unnoticed
    if len(candidates) > 1:
        raise HVDError(
            f"{row.source}: {listed(candidates)} could each hold the prompt; "
            "set the workload's column or format, or keep only one of them"
        )
    if not chats and row.filled(["content", "text", "message"]) and is_role(row.first("role")):
        raise HVDError(
            f"{row.source}: the row is a single message; put each conversation's messages in "
            "one row, or set the workload's column to read each as a prompt"
        )
    if candidates:
        return candidates
    if present := row.present(PROMPT_COLUMNS) or row.present(CHAT_COLUMNS):
        return present[:1]  # reading it will say what is wrong with it
    raise MissingColumn("prompt column", row.values, _CURE)


def _column_messages(row: Row, key: str) -> list[Message]:
    value = row.values[key]
    if row.first(key) is None:
        raise RowError(f"{key} is empty")
    if fold(key) == "turns":
        return first_turn(value)
    if fold(key) not in map(fold, PROMPT_COLUMNS) and _looks_like_list(value):
        stored = decoded(value, key) if fold(key) in CHAT_COLUMNS else _structure_in(value)
        if isinstance(stored, list) and all(isinstance(item, dict) for item in stored):
            value = stored
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], str):
            return [user_message(value[0])]
        return normalise_messages(value)
    if isinstance(value, dict):
        return normalise_messages([value])
    return [user_message(as_text(value))]


def _history(row: Row) -> list[Message]:
    """The earlier [prompt, response] pairs that some Alpaca files carry."""
    pairs = decoded(row.first("history"), "history") or []
    if not isinstance(pairs, list) or any(
        not isinstance(pair, list) or len(pair) != 2 for pair in pairs
    ):
        raise RowError("history is not a list of [prompt, response] pairs")
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _fill(template: str, row: Row) -> str:
    pieces, has_text = [], False
    for literal, name, _, _ in Formatter().parse(template):
        value = None if name is None else row.require(name, cure="correct the workload's format")
        has_text |= value is not None
        pieces += [literal, as_text(value)]
    if not has_text:
        raise RowError("every column of the format is empty")
    return "".join(pieces)


def _logged_response(value: Any) -> list[Message]:
    """Text, a message, or a whole OpenAI response. An error object or a status gives none."""
    if isinstance(value, str) and '"choices"' in value:
        stored = _structure_in(value)
        value = stored if isinstance(stored, dict) and "model" in stored else value
    if isinstance(value, dict):
        value = value.get("body", value)
    if isinstance(value, dict) and isinstance(value.get("choices"), list) and value["choices"]:
        choice = value["choices"][0]
        value = choice.get("message", choice.get("text")) if isinstance(choice, dict) else None
    if isinstance(value, dict):
        is_message = value.keys() & {"content", "tool_calls"}
        return [normalise_message({"role": "assistant"} | value)] if is_message else []
    if isinstance(value, list):
        is_chat = all(isinstance(item, dict) and "role" in item for item in value)
        return normalise_messages(value) if is_chat else []
    return [] if value is None else [{"role": "assistant", "content": as_text(value)}]


def _looks_like_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def _structure_in(value: Any) -> Any:
    """What a JSON string holds; any other value as it is."""
    try:
        return decoded(value, "the value")
    except RowError:
        return value
