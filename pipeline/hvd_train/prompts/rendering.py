"""Renders logged messages under the target's template, which may be stricter than the logs' API."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from hvd.base.errors import HVDError
from hvd.base.files import digest
from hvd.requests.chat import Chat
from hvd_train.common.config import Config
from hvd_train.common.target import target_tokenizer
from hvd_train.workloads.conversation import Message, Tool

# What a template that prints the date is told, so that the same files always give the same ids.
_NOW = datetime(2026, 1, 1)


def target_chat(config: Config) -> Chat:
    return Chat(target_tokenizer(config.target), config.prompts.template_options, now=_NOW)


def render(
    chat: Chat, messages: Sequence[Message], tools: list[Tool] | None, to_answer: bool = True
) -> str:
    """As logged if the template takes that, and else in the nearest form that it does take."""
    try:
        return chat.render(messages, tools, to_answer=to_answer)
    except HVDError:
        for has_system_role in (True, False):
            with suppress(HVDError):
                return chat.render(_strict(messages, has_system_role), tools, to_answer=to_answer)
        raise


def _strict(messages: Sequence[Message], has_system_role: bool) -> list[Message]:
    """Roles alternate, a system message comes only first, and call ids have nine characters."""
    strict: list[Message] = []
    for message in map(dict, messages):
        is_first = all(each["role"] == "system" for each in strict[-1:])
        if message["role"] == "system" and not (has_system_role and is_first):
            message["role"] = "user"
        if message["role"] == "tool":
            message["tool_call_id"] = digest(message.get("tool_call_id"))[:9]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": digest(call.get("id"))[:9]} for call in calls]
        before = strict[-1] if strict else {}
        if before.get("role") == message["role"] != "tool" and "tool_calls" not in before:
            message["content"] = strict.pop()["content"] + "\n\n" + message["content"]
        strict.append(message)
    return strict
