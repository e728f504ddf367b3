"""Reads a reply of another form than ours, by the tokenizer's own response template."""

from collections.abc import Mapping
from typing import Any

import regex
from transformers.utils.chat_parsing import ResponseParser

from hvd.requests.schema import SchemaMisfit
from hvd.serving.builtin.replies.argument_types import ANY, ArgumentTypes
from hvd.serving.builtin.replies.blocks import Reply
from hvd.serving.builtin.replies.json_calls import MALFORMED, add_calls, calls_in
from hvd.serving.builtin.replies.scanner import NEVER, Reading, Scanner
from hvd.serving.builtin.replies.syntax import REASONING_FIELDS, Syntax

_BREAK = "\ufdd0"  # a noncharacter, which keeps the template from matching a tag that is spelled
_TAG_ENDS = regex.compile("(?<=>)")


def read_by_template(
    scanner: Scanner, syntax: Syntax, reply: Reply, tools: Mapping[str, ArgumentTypes], prompt: str
) -> Reading[None]:
    """Its calls are known only once they are whole."""
    reader = _Reader(syntax, reply, tools, prompt)
    spellings = [regex.escape(it.spelling) for it in syntax.tags.values() if it.token is not None]
    while found := (yield from scanner.until("|".join(spellings) or NEVER, reader.feed)):
        reader.feed(_BREAK.join(found[0]))
    reader.finish(scanner.is_cut)


class _Reader:
    def __init__(
        self, syntax: Syntax, reply: Reply, tools: Mapping[str, ArgumentTypes], prompt: str
    ) -> None:
        typed: list[Any] = [_with_plain_types(name, types) for name, types in tools.items()]
        self._parser: ResponseParser | None = ResponseParser(syntax.template, prompt, tools=typed)
        self._syntax, self._reply, self._tools = syntax, reply, tools
        self._unreported = ""  # what the parser has been given, and has not yet given back
        self._is_in_call = False
        reply.end_reasoning()  # a template's fields are stripped

    def feed(self, text: str) -> None:
        for piece in _TAG_ENDS.split(self._syntax.spelled(text)):
            self._unreported += piece
            self._parse(piece)

    def finish(self, is_cut: bool) -> None:
        if is_cut and self._is_in_call:
            self._parser = None
        self._parse(None)

    def _parse(self, piece: str | None) -> None:
        """None is the end of the text."""
        if parser := self._parser:
            try:
                events = parser.finalize()[1] if piece is None else parser.feed(piece)
            except MALFORMED:
                self._parser = None
            else:
                for event in events:
                    self._take(event)
                return
        self._write_text(self._unreported)
        self._unreported = ""

    def _take(self, event: Mapping[str, Any]) -> None:
        kind, name = event["type"], event["field"]
        self._is_in_call = name == "tool_calls" and kind != "region_close"
        if kind == "region_chunk" and name != "tool_calls":
            if name in REASONING_FIELDS:
                self._reply.write_reasoning(event["text"].replace(_BREAK, ""))
            else:
                self._write_text(event["text"])
            self._unreported = self._unreported.partition(event["text"])[2]
        elif kind == "region_close" and name != "content":
            if name in REASONING_FIELDS:
                self._reply.end_reasoning()
            elif name == "tool_calls" and not self._add_calls(event["value"]):
                self._write_text(self._unreported)
            self._unreported = ""

    def _add_calls(self, value: Any) -> bool:
        try:
            calls = [(name, text.replace(_BREAK, "")) for name, text in calls_in(value)]
            return not self._reply.is_stopped and add_calls(self._reply, calls, self._tools)
        except SchemaMisfit:
            raise
        except MALFORMED:
            return False

    def _write_text(self, text: str) -> None:
        self._reply.write_text(text.replace(_BREAK, ""), may_precede_call=True)


def _with_plain_types(name: str, types: ArgumentTypes) -> dict[str, Any]:
    """transformers converts an argument by its `type` alone, and follows no reference."""
    allowed = {key: types.of(key) for key in types.declared}
    properties = {key: {"type": sorted(it)} for key, it in allowed.items() if it != ANY}
    return {"name": name, "parameters": {"properties": properties}}
