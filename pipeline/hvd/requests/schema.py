"""A caller's JSON schema: its limits, and the check of an output against all of it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from hvd.base.errors import HVDError, first_line

MOST_SCHEMA_CHARS = 1_000_000
MOST_SCHEMA_DEPTH = 400  # llguidance follows references by recursion, and overflows its stack

# Without `$schema`, the first draft that can read a schema is taken to be its own.
_VALIDATORS = (
    jsonschema_rs.validator_for,
    jsonschema_rs.Draft7Validator,
    jsonschema_rs.Draft4Validator,
)


class SchemaMisfit(HVDError):
    """The model's output is at fault, and not the request."""


class Schema:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = given
        try:
            text = json.dumps(given, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise HVDError(f"The schema is not JSON ({first_line(error)}); correct it.") from error
        if len(text) > MOST_SCHEMA_CHARS:
            raise HVDError(f"The schema has over {MOST_SCHEMA_CHARS:,} characters; shorten it.")
        if 'ef":' in text and self._depth() > MOST_SCHEMA_DEPTH:  # $ref, $dynamicRef and the like
            raise HVDError(
                f"The schema's references lead over {MOST_SCHEMA_DEPTH} levels deep; flatten it."
            )

    @cached_property
    def validator(self) -> jsonschema_rs.Validator:
        """It fetches no reference, be that to a file or to a host."""
        errors = []
        for make in _VALIDATORS:
            try:
                return make(dict(self.given), validate_formats=True, offline=True)
            except (ValueError, jsonschema_rs.ReferencingError) as error:
                errors.append(error)
        raise HVDError(f"Cannot use the JSON schema ({first_line(errors[0])}); correct it.")

    def check(self, text: str, what: str = "The output") -> None:
        """A grammar lacks some keywords and gets others wrong, so it does not vouch for a text."""
        validator = self.validator
        try:
            validator.validate(read_json(text))
        except jsonschema_rs.ValidationError as error:
            keyword = "/".join(map(str, error.schema_path))
            if keyword.endswith("Contains"):  # minContains and maxContains only qualify it
                keyword += " and contains"
            raise SchemaMisfit(
                f"{what} breaks {keyword or 'all'} of its schema ({first_line(error)}); "
                "try again, or state that rule in the prompt."
            ) from None
        except (ValueError, RecursionError) as error:
            raise SchemaMisfit(
                f"{what} ended before it was the JSON that its schema asks for "
                f"({first_line(error)}); try again, without stop strings."
            ) from None

    def resolve(self, reference: object) -> Any:
        """What a JSON pointer names. Any other reference gives None."""
        if isinstance(reference, str) and (reference + "/").startswith("#/"):
            found: Any = self.given
            with suppress(LookupError, TypeError, ValueError):
                for step in unquote(reference).split("/")[1:]:
                    step = step.replace("~1", "/").replace("~0", "~")
                    found = found[int(step) if isinstance(found, list) else step]
                return found
        return None

    def _depth(self) -> int:
        """No less than the longest way down through objects, lists and references."""
        import networkx

        nodes, graph = list(_containers(self.given)), networkx.DiGraph()
        objects = [node for node in nodes if isinstance(node, Mapping)]
        graph.add_edges_from((id(node), id(it)) for node in nodes for it in _children(node))
        # An inner id changes what a pointer names. The root stands in for any target.
        has_ids = any(isinstance(it.get("$id", it.get("id")), str) for it in objects[1:])
        for node in objects:
            for key in ("$ref", "$dynamicRef", "$recursiveRef"):
                if isinstance(node.get(key), str):
                    target = None if has_ids else self.resolve(node[key])
                    graph.add_edge(id(node), id(self.given if target is None else target))
        cycles, depths = networkx.condensation(graph), dict[int, int]()
        for part in networkx.topological_sort(cycles):
            above = max((depths[it] for it in cycles.predecessors(part)), default=0)
            depths[part] = above + len(cycles.nodes[part]["members"])
        return max(depths.values(), default=0)


def read_json(text: str) -> Any:
    """Python's reader takes NaN and Infinity, and a client's would not."""

    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is no JSON")

    return json.loads(text, parse_constant=refuse)


def _children(node: Any) -> list[Any]:
    values = node.values() if isinstance(node, Mapping) else node
    return [it for it in values if isinstance(it, Mapping | list)]


def _containers(root: Any) -> Iterator[Any]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += _children(node)
