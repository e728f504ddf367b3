"""An XML call writes every value as text, so only its tool's schema tells the value's type."""

import ast
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import regex

from hvd.requests.schema import Schema, read_json
from hvd.serving.builtin.replies.json_calls import MALFORMED, as_json

Types = frozenset[str]

ANY = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    dict: "object",
    list: "array",
}
# Keywords that tell what is meant where a schema states no type.
_IMPLIED = {
    "object": ("properties", "additionalProperties", "patternProperties", "required"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_MOST_PYTHON_CHARS = 100_000
_PATTERN_SECONDS = 0.01


class ArgumentTypes:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @cached_property
    def declared(self) -> dict[str, Any]:
        """The schemas of the parameters that are named, however indirectly."""
        found: dict[str, Any] = {}

        def note(schema: Mapping[str, Any]) -> Types:
            for name, its in schema.get("properties", {}).items():
                found.setdefault(name, its)
            return ANY

        self._combined(self.schema.given, note)
        return found

    def of(self, name: str) -> Types:
        """The types that a parameter may have. There are none if it is forbidden."""

        def own(schema: Mapping[str, Any]) -> Types:
            named = [
                its
                for pattern, its in schema.get("patternProperties", {}).items()
                if regex.search(pattern, name, timeout=_PATTERN_SECONDS)
            ]
            named += [schema["properties"][name]] if name in schema.get("properties", ()) else []
            parts = named or [schema.get("additionalProperties", True)]
            return ANY.intersection(*(self._combined(it, _stated_types) for it in parts))

        return self._combined(self.schema.given, own)

    def as_json(self, name: str, text: str) -> str:
        """Text stays a string if it has no type, or is no value of an allowed one."""
        types = self.of(name)
        with suppress(*MALFORMED, SyntaxError):
            value = _literal(text, types)
            if types != ANY and _TYPES[type(value)] in types - {"string"}:
                is_text = "string" in types and self._fits(name, text) > self._fits(name, value)
                return as_json(text if is_text else value)
        return as_json(text)

    def _fits(self, name: str, value: Any) -> bool:
        with suppress(ValueError):  # a schema that is not strict need not be valid
            errors = self.schema.validator.iter_errors({name: value})
            return not any(error.instance_path for error in errors)
        return True

    def _combined(self, root: Any, own: Callable[[Mapping[str, Any]], Types]) -> Types:
        """Of a schema's `own` types, and those of the schemas that it refers to or combines."""
        known: dict[int, Types] = {}

        def types(schema: Any) -> Types:
            if not isinstance(schema, Mapping):
                return frozenset() if schema is False else ANY
            if id(schema) not in known:
                known[id(schema)] = ANY  # for a reference that leads back to here
                with suppress(*MALFORMED, TimeoutError, regex.error):
                    known[id(schema)] = combine(schema)
            return known[id(schema)]

        def combine(schema: Mapping[str, Any]) -> Types:
            every = [self.schema.resolve(schema.get("$ref")), *schema.get("allOf", ())]
            found = own(schema).intersection(*map(types, every))
            branches = [schema[key] for key in ("then", "else") if key in schema]
            for choices in filter(None, (schema.get("anyOf"), schema.get("oneOf"), branches)):
                # A choice that says nothing, such as one of another kind of call, tells no type.
                if telling := [it for it in map(types, choices) if it != ANY]:
                    found &= frozenset().union(*telling)
            return found | {"null"} if schema.get("nullable") is True else found

        return types(root)


def _stated_types(schema: Mapping[str, Any]) -> Types:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    stated = schema.get("type") or [
        kind for kind, keywords in _IMPLIED.items() if any(it in schema for it in keywords)
    ]
    if values:
        stated = [_TYPES[type(value)] for value in values]
    types = ANY & {it.lower() for it in ([stated] if isinstance(stated, str) else stated)}
    return types | {"integer"} if "number" in types else types or ANY


def _literal(text: str, types: Types) -> Any:
    """JSON, or what Python prints for the same value, which is how templates show earlier calls."""
    try:
        value = read_json(text.lower() if text.strip() in ("True", "False") else text)
    except ValueError:
        if "string" in types and text != "None":
            raise
        value = ast.literal_eval(text.strip()[:_MOST_PYTHON_CHARS])
    is_whole = isinstance(value, float) and value.is_integer() and "number" not in types
    return int(value) if is_whole else value
