"""Turns text and chat messages into token ids, losing nothing on the way."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from hvd.base.errors import HVDError, first_line

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]]

_TOOLS_NOTE = (
    "You can call these tools:\n{tools}\n"
    'To call one, answer with <tool_call>{{"name": ..., "arguments": ...}}</tool_call>.'
)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}},
    },
}
# transformers passes no functions to a template, so a macro stands in for its own.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set it = namespace(text=format) %}"
    "{% for code, value in hvd_clock.items() %}{% set it.text = it.text.replace(code, value) %}"
    "{% endfor %}{{ it.text }}{% endmacro +%}"
)
_DATE_CODES = [
    f"%{flag}{code}" for flag in ("", "-") for code in "aAbBcCdDeFGHIjklmMpRSTuUVwWxXyYzZ"
]
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PIECE_CHARS = 2**15
_TOKENS_PER_CUT = 16  # more than cutting a text in two ever adds


class TooLong(HVDError):
    def __init__(self, tokens: str, limit: int) -> None:
        super().__init__(f"The prompt is too long: {tokens} tokens, where {limit} fit; shorten it.")
        self.tokens = tokens


class Chat:
    """Many templates drop tools and tool calls silently; for those, they are written as text.

    A template that prints the date is given `now`, or else the present.
    """

    def __init__(
        self,
        tokenizer: Any,
        template_options: Mapping[str, Any] | None = None,
        now: datetime | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._options = dict(template_options or {})
        self._clock = {code: now.strftime(code) for code in _DATE_CODES} if now else None

    def encode_text(self, text: str, limit: int = sys.maxsize) -> list[int]:
        self.refuse_far_past(limit, text)
        start = self.tokenizer.bos_token
        already_started = bool(start) and text.startswith(start)
        return self.encode(text, add_special_tokens=not already_started)

    def encode_messages(
        self, messages: Sequence[Message], tools: Tools | None = None, limit: int = sys.maxsize
    ) -> list[int]:
        text = self.render(messages, tools)
        self.refuse_far_past(limit, text)
        return self.encode(text)

    def refuse_far_past(self, limit: int, text: str) -> None:
        """Encodes only enough of a huge text to know. The exact check is left to the caller."""
        if len(text) <= max(_PIECE_CHARS, 8 * limit):
            return
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARS):
            tokens += len(self.encode(text[start : start + _PIECE_CHARS])) - _TOKENS_PER_CUT
            if tokens > limit:
                raise TooLong(f"over {tokens}", limit)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise HVDError("The prompt is not valid Unicode; save or pass it as UTF-8.") from error
        encoded = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    def render(
        self, messages: Sequence[Message], tools: Tools | None = None, *, to_answer: bool = True
    ) -> str:
        """The template writes any start token, so the text is encoded without special tokens."""
        if not self.tokenizer.chat_template:
            raise HVDError("The tokenizer has no chat template; use an instruct model or raw text.")
        try:
            turns = [_normalised(message) for message in messages]
            has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
            if has_calls and not self._writes_calls:
                turns = _calls_as_text(turns)
            elif has_calls and self.takes_one_call_at_a_time:
                turns = _one_call_each(turns)
            if tools and not self._writes_tools:
                turns, tools = _tools_as_text(turns, tools), None
            return self._apply(turns, tools, to_answer)
        except (TemplateError, KeyError, TypeError, ValueError) as error:
            raise HVDError(
                f"The chat template refuses these messages ({first_line(error)}); "
                "give each a role and content that the model accepts."
            ) from error

    def _apply(self, turns: Sequence[Message], tools: Tools | None, to_answer: bool) -> str:
        options, tools = self._options, tools or None
        template = self.tokenizer.get_chat_template(options.get("chat_template"), tools)
        if self._clock and "strftime_now" in template:
            options = options | {"chat_template": _FIXED_CLOCK + template, "hvd_clock": self._clock}
        text: str = self.tokenizer.apply_chat_template(
            turns, tools=tools, add_generation_prompt=to_answer, tokenize=False, **options
        )
        return text

    def _keeps(self, words: Sequence[str], turns: list[Message], tools: Tools | None) -> bool:
        try:
            text = self._apply([{"role": "user", "content": "Hi"}, *turns], tools, True)
        except (TemplateError, TypeError):
            return False
        return all(word in text for word in words)

    @cached_property
    def _writes_tools(self) -> bool:
        return self._keeps(["probe_tool"], [], [_PROBE_TOOL])

    @cached_property
    def _writes_calls(self) -> bool:
        return self._keeps_calls(1)

    @cached_property
    def takes_one_call_at_a_time(self) -> bool:
        """Whether the template refuses or drops the second tool call of a message."""
        return self._writes_calls and not self._keeps_calls(2)

    def _keeps_calls(self, count: int) -> bool:
        calls, results, words = [], [], []
        for n in range(count):
            function = {"name": f"probe_call{n}", "arguments": {"key": f"probe_argument{n}"}}
            calls.append({"id": f"12345678{n}", "type": "function", "function": function})
            result = {"content": f"probe_result{n}", "tool_call_id": f"12345678{n}"}
            results.append({"role": "tool", **result})
            words += [f"probe_{part}{n}" for part in ("call", "argument", "result")]
        answer: Message = {"role": "assistant", "content": "", "tool_calls": calls}
        return self._keeps(words, [answer, *results], None)


def text_of(message: Message) -> str:
    if (content := message.get("content")) is None:
        return ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _normalised(message: Message) -> dict[str, Any]:
    """Templates expect text content and decoded arguments, where OpenAI's format allows more."""
    turn = {key: value for key, value in message.items() if value is not None}
    turn["content"] = text_of(message)
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [{**call, "function": _decoded(call["function"])} for call in calls]
    return turn


def _decoded(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(json.JSONDecodeError):  # a model's broken JSON stays the text that it was
            arguments = json.loads(arguments)
    return {"name": function["name"], "arguments": arguments}


def _calls_as_text(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    written: list[dict[str, Any]] = []
    previous_role = None
    for turn in turns:
        role, parts = turn["role"], [turn["content"]]
        if role == "tool":
            parts = [f"<tool_response>{turn['content']}</tool_response>"]
            if previous_role == "tool":  # some templates insist that roles alternate
                parts.insert(0, written.pop()["content"])
        for call in turn.get("tool_calls", ()):
            parts.append(f"<tool_call>{_json(call['function'])}</tool_call>")
        content = "\n".join(part for part in parts if part)
        reasoning = {key: turn[key] for key in turn.keys() & _REASONING_KEYS}
        written.append({"role": "user" if role == "tool" else role, "content": content} | reasoning)
        previous_role = role
    return written


def _one_call_each(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each further call of a message becomes a message, after the result of the call before it."""
    written: list[dict[str, Any]] = []
    waiting: list[dict[str, Any]] = []
    for turn in turns:
        if turn["role"] == "tool":
            written += [turn, *waiting[:1]]
            del waiting[:1]
            continue
        calls = turn.get("tool_calls", ())
        written += [*waiting, turn | {"tool_calls": calls[:1]} if calls else turn]
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
    return written + waiting


def _tools_as_text(turns: list[dict[str, Any]], tools: Tools) -> list[dict[str, Any]]:
    """Into the first message, since not every template takes a system message."""
    listed = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    note, first = _TOOLS_NOTE.format(tools=listed), turns[0]
    parts = (first["content"], note) if first["role"] == "system" else (note, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *turns[1:]]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
