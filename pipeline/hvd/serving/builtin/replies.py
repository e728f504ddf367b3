"""Splits a model's text into reasoning, content and tool calls, while it comes."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any, Self

from hvd.requests.chat import Tools

# Response templates, in transformers' format, for tokenizers that bring none.
_REASONING = {"open_pattern": r"\A\s*<think>", "close": "</think>"}
_JSON_CALL = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "content_args": {"allow_non_json": True},  # or one bad call would end the parsing
    "repeats": True,
}
_XML_VALUE = r"\n?(?P<value>.*?)\n?(?:</parameter>|(?=\n<parameter=)|(?:</function>\s*)?\Z)"
_XML_CALL = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close": ["</function>\n</tool_call>", "</function></tool_call>"],
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>" + _XML_VALUE},
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    "repeats": True,
}
_BARE_STARTS = [f'{{"{key}"' for key in ("name", "type", "function", "parameters", "arguments")]
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", type(None): "null"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TAG_ENDS = re.compile("(?<=>)")
_MALFORMED = (AttributeError, KeyError, RecursionError, TypeError, ValueError)


@dataclass
class Reply:
    """A message, or a piece of one."""

    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # as in OpenAI's stream

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.calls)

    def extend(self, more: "Reply") -> None:
        self.content += more.content
        self.reasoning += more.reasoning
        self.calls += more.calls


class ReplyParser:
    """What begins like a tool call and turns out to be none is content, so no text is lost.

    Without `tags` it knows only bare calls: JSON that is all of the content, as Llama writes them.
    """

    def __init__(
        self, tools: Tools = (), one_call: bool = False, tags: Any = None, strips: bool = False
    ) -> None:
        self.whole, self._new = Reply(), Reply()
        self._names = {tool["function"]["name"] for tool in tools}
        self._one_call, self._tags, self._strips = one_call, tags, strips
        self._unreported = ""  # what `tags` has been given, and has not yet given back
        self._is_in_call = False
        self._held = Reply()  # whitespace that may turn out to end its part, or a bare call

    @classmethod
    def for_chat(cls, tokenizer: Any, prompt: Sequence[int], tools: Tools, one_call: bool) -> Self:
        """A tokenizer with its own response template must be fed its special tokens too."""
        typed = [_with_plain_types(tool["function"]) for tool in tools]
        if getattr(tokenizer, "response_template", None):
            tags = tokenizer.get_response_parser(prefix=tokenizer.decode(prompt), tools=typed)
            return cls(tools, one_call, tags, strips=True)
        fields: dict[str, Any] = {"content": {}, "reasoning": _REASONING}
        if tools:
            is_xml = "<function=" in str(tokenizer.chat_template)
            fields["tool_calls"] = _XML_CALL if is_xml else _JSON_CALL
        is_thinking = tokenizer.decode(prompt[-16:]).rstrip().endswith("<think>")
        template = {"start_anchor": "\n", "fields": fields}
        prefix = "\n<think>" if is_thinking else ""
        return cls(
            tools, one_call, tokenizer.get_response_parser(template, prefix=prefix, tools=typed)
        )

    def feed(self, text: str, finish_reason: str | None = None) -> Reply:
        """Returns what has become certain."""
        self._new = Reply()
        for piece in _TAG_ENDS.split(text):
            self._unreported += piece
            self._parse(piece)
        if finish_reason:
            is_open_xml = self._unreported.count("<function=") > self._unreported.count(
                "</function>"
            )
            if self._is_in_call and (finish_reason == "length" or is_open_xml):
                self._tags = None
            self._parse(None)
            self._finish()
        return self._new

    def _parse(self, piece: str | None) -> None:
        """None is the end of the text."""
        if self._tags:
            try:
                for event in self._tags.finalize()[1] if piece is None else self._tags.feed(piece):
                    self._take(event)
                return
            except _MALFORMED:
                self._tags = None
        text, self._unreported = self._unreported, ""
        self._add_text("content", text)

    def _take(self, event: Mapping[str, Any]) -> None:
        kind, name = event["type"], event["field"]
        self._is_in_call = name == "tool_calls" and kind != "region_close"
        if kind == "region_chunk" and name != "tool_calls":
            self._add_text("reasoning" if name in _REASONING_FIELDS else "content", event["text"])
            self._unreported = self._unreported.partition(event["text"])[2]
        elif kind == "region_close" and name != "content":
            if name == "tool_calls":
                try:
                    self._add_calls(list(_functions(event["value"])))
                except _MALFORMED:
                    self._add_text("content", self._unreported)
            self._unreported, self._strips = "", True

    def _add_text(self, part: str, text: str) -> None:
        text, is_first = getattr(self._held, part) + text, not getattr(self.whole, part)
        if is_first and (self._strips or part == "reasoning"):
            text = text.lstrip()
        certain = text.rstrip() if self._tags or self._names else text
        if is_first and part == "content" and self._names and _may_be_bare_call(text):
            certain = ""
        setattr(self._held, part, text[len(certain) :])
        self._report(Reply(certain) if part == "content" else Reply(reasoning=certain))

    def _add_calls(self, functions: list[dict[str, str]]) -> None:
        for function in functions:
            if not (self._one_call and self.whole.calls):
                # Mistral's template insists on nine letters or digits.
                call = {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}
                self._report(Reply(calls=[{"index": len(self.whole.calls), **call}]))

    def _finish(self) -> None:
        rest = self._held.content
        with suppress(*_MALFORMED):
            functions = [it for value in _json_values(rest) for it in _functions(value, bare=True)]
            if functions and all(function["name"] in self._names for function in functions):
                self._add_calls(functions)
                return
        self._report(Reply(rest.rstrip() if self.whole.calls else rest))

    def _report(self, more: Reply) -> None:
        self._new.extend(more)
        self.whole.extend(more)


def _functions(value: Any, bare: bool = False) -> Iterator[dict[str, str]]:
    """From one call or a list, in any of the usual shapes. Raises if it is something else."""
    value = _json(value)
    for call in value if isinstance(value, list) and value else [value]:
        call = call["function"] if isinstance(call.get("function"), dict) else call
        name, arguments = call["name"], _json(call.get("arguments", call.get("parameters")))
        arguments = {} if arguments is None and not bare else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError("no tool call")
        yield {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}


def _json_values(text: str) -> Iterator[Any]:
    while text := text.lstrip("; \n"):
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        yield value
        text = text[end:]


def _json(value: Any) -> Any:
    """Models write raw line breaks in strings."""
    return json.loads(value, strict=False) if isinstance(value, str) else value


def _may_be_bare_call(text: str) -> bool:
    start = "".join(text[:80].split()).removeprefix("[")
    return any(start.startswith(it) or it.startswith(start) for it in _BARE_STARTS)


def _with_plain_types(function: Mapping[str, Any]) -> Mapping[str, Any]:
    """transformers converts an argument by its `type` alone, and follows no reference."""
    root = function.get("parameters") or {}

    def plain(schema: Any) -> Any:
        if "$ref" in schema:
            return plain(reduce(getitem, schema["$ref"].split("/")[1:], root))
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return {"anyOf": list(map(plain, choices))}
        return {"type": [_JSON_TYPES.get(type(it)) for it in schema.get("enum", ())]} | schema

    properties = {}
    with suppress(*_MALFORMED):
        for name, schema in root["properties"].items():
            with suppress(*_MALFORMED):
                properties[name] = plain(schema)
    return {"name": function["name"], "parameters": {"properties": properties}}
