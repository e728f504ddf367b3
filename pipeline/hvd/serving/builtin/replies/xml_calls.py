"""Reads a call in the XML of Qwen's models.

That form escapes nothing. So a tag ends a value only where the call's syntax goes on from it.
"""

from collections.abc import Mapping

from hvd.serving.builtin.replies.argument_types import ANY, ArgumentTypes
from hvd.serving.builtin.replies.blocks import Reply
from hvd.serving.builtin.replies.json_calls import as_json
from hvd.serving.builtin.replies.scanner import Match, Reading, Scanner
from hvd.serving.builtin.replies.syntax import Syntax

FUNCTION = r"\s*<function=(?P<name>[^<>\n]+)>"
_NEXT = r"\s*(?:<parameter=(?P<key>[^<>\n]+)>|</function>)"
_QUOTED_CALL = r"(?P<quoted><function=[^<>\n]+>\s*<parameter=[^<>\n]+>)"
_POSSIBLE_END = rf"{_QUOTED_CALL}|(?P<close>\n?</parameter>)?{_NEXT}"
_LONGEST_SCALAR = 64  # characters; a longer value is a string, unless it opens with a bracket


class _Value:
    """Writes one argument. A string is passed on as it comes."""

    def __init__(self, name: str, types: ArgumentTypes, syntax: Syntax, reply: Reply) -> None:
        self._name, self._types, self._syntax, self._reply = name, types, syntax, reply
        self._allowed = types.of(name) or ANY
        self.may_be_string = "string" in self._allowed
        self._held: str | None = ""  # until it is known to be a string

    def write(self, text: str) -> None:
        text = self._syntax.spelled(text)
        if self._held is not None:
            self._held += text
            if not self._is_string(self._held):
                return
            text, self._held = self._held, None
            self._reply.write_arguments('"')
        self._reply.write_arguments(as_json(text)[1:-1])

    def end(self) -> None:
        held = self._held
        self._reply.write_arguments('"' if held is None else self._types.as_json(self._name, held))

    def _is_string(self, start: str) -> bool:
        if not self.may_be_string or len(start) <= _LONGEST_SCALAR:
            return False
        is_nested = self._allowed != ANY and self._allowed & {"object", "array"}
        return not (is_nested and start.lstrip()[:1] in "[{")


class XmlCall:
    """Of a tool that has these `types`. Under a grammar, it ends at its first closing tag."""

    def __init__(
        self,
        scanner: Scanner,
        syntax: Syntax,
        reply: Reply,
        types: ArgumentTypes,
        is_constrained: bool,
    ) -> None:
        self._scanner, self._syntax, self._reply = scanner, syntax, reply
        self._types, self._is_constrained = types, is_constrained
        self._keys: set[str] = set()

    def read_arguments(self) -> Reading[bool]:
        """From after the function's name, up to the closing tag. Returns whether they are whole."""
        self._reply.write_arguments("{")
        found = yield from self._scanner.match(_NEXT)
        while found and (key := found["key"]):
            self._reply.write_arguments(", " * bool(self._keys) + as_json(key) + ": ")
            self._keys.add(key)
            found = yield from self._read_value(_Value(key, self._types, self._syntax, self._reply))
        if found:
            self._reply.write_arguments("}")
        return bool(found)

    def _read_value(self, value: _Value) -> Reading[Match | None]:
        """Returns the tags that end it."""
        is_inline = not (yield from self._scanner.match(r"\n"))
        quoted_calls, quotes_tags = 0, False
        while found := (yield from self._scanner.until(_POSSIBLE_END, value.write)):
            if found["quoted"] and not self._is_constrained:
                is_end, quoted_calls = False, quoted_calls + 1
            elif found["quoted"] or quoted_calls:
                is_end, quoted_calls = False, max(0, quoted_calls - (not found["key"]))
            elif key := found["key"]:
                # Models forget a closing tag. Only what cannot be a string shows that for certain.
                close = found["close"] or ""
                is_closed = close.startswith("\n") or (close and (is_inline or not quotes_tags))
                is_end = (is_closed or not value.may_be_string) and self._is_new(key, quotes_tags)
            else:
                is_end = yield from self._ends_call()
            if is_end:
                value.end()
                return found
            quotes_tags = True
            value.write(found[0])
        return None

    def _is_new(self, key: str, must_be_declared: bool) -> bool:
        is_allowed = key in self._types.declared or (not must_be_declared and self._types.of(key))
        return bool(is_allowed) and key not in self._keys

    def _ends_call(self) -> Reading[bool]:
        """After `</function>`. If the call is closed a second time, the first was quoted."""
        scanner, close = self._scanner, rf"\s*{self._syntax.end_call.pattern}"
        start = scanner.at
        if not (closed := (yield from scanner.peek(close))):
            return (yield from scanner.is_at_end())
        if self._is_constrained:
            return True
        next_call = self._syntax.call.pattern + FUNCTION
        found = yield from scanner.until(f"{next_call}|</function>{close}")
        scanner.at = start
        if found:
            return bool(found["name"])
        return not (scanner.is_cut and scanner.text[closed.end() :].strip())


def read_xml_call(
    scanner: Scanner,
    syntax: Syntax,
    reply: Reply,
    tools: Mapping[str, ArgumentTypes],
    is_constrained: bool,
) -> Reading[bool]:
    """Returns whether there was one."""
    head = yield from scanner.match(FUNCTION)
    if not head or (name := head["name"].strip()) not in tools:
        return False
    reply.begin_call(name)
    call = XmlCall(scanner, syntax, reply, tools[name], is_constrained)
    return (yield from call.read_arguments()) and reply.end_call()
