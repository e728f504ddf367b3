"""Structured output: llguidance says which tokens may come next, and drafts are fitted to that."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance
import llguidance.hf
import torch
from torch import Tensor

from hvd.base.constants import LARGEST_TREE
from hvd.base.errors import HVDError, first_line
from hvd.base.tree import Source, Tree
from hvd.requests.schema import Schema

# Free whitespace lets a model fill its limit with spaces, and leaves no token forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LEAST_CHANCE = 0.3  # that a node is reached, for the forced tokens after it to be worth adding
_EXACT_INTEGERS = 2**53  # llguidance reads a schema's numbers as floats
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LITERALS = ("const", "enum", "default", "examples")


class Grammar:
    """One request's place in a grammar. It may follow several in turn, with free text between."""

    def __init__(
        self,
        tokenizer: llguidance.LLTokenizer,
        ends: Sequence[int],
        matcher: llguidance.LLMatcher | None = None,
    ) -> None:
        self._tokenizer, self.ends, self._matcher = tokenizer, ends, matcher

    @property
    def is_active(self) -> bool:
        return self._matcher is not None

    def follow(self, other: "Grammar", written: str = "") -> None:
        """From here on. A token may have `written` its start, and if wrongly the text is free."""
        assert other._matcher
        matcher = other._matcher.deep_copy()
        tokens = self._tokenizer.greedy_tokenize(written.encode(errors="replace").decode())
        self._matcher = matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def release(self) -> None:
        self._matcher = None

    def mask(self, scores: Tensor) -> Tensor:
        """For the position after the last token that `advance` has seen."""
        if not self._matcher:
            return scores
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        _check(self._matcher)
        banned = (allowed[: scores.shape[1]] == 0).to(scores.device, non_blocking=True)
        return scores.masked_fill(banned, -torch.inf)

    def advance(self, token: int) -> None:
        if self._matcher and token not in self.ends:
            self._matcher.consume_token(token)
            _check(self._matcher)

    def fit_draft(self, tree: Tree, room: int) -> Tree:
        """The tree without the tokens that are forbidden, and with those that are forced."""
        if not self._matcher:
            return tree
        matcher, most = self._matcher.deep_copy(), max(len(tree), LARGEST_TREE)
        children = defaultdict[int | None, dict[int, int | None]](dict)
        for node in range(1, len(tree)):
            children[tree.parents[node]][tree.tokens[node]] = node
        steps = tree.steps.tolist() if tree.chances else [1.0] * len(tree)
        tokens, parents, chances = [tree.tokens[0]], [-1], [1.0]
        sources: list[Source] = ["none"]

        def extend(node: int | None, depth: int) -> None:
            """After the last of `tokens`, which is `node` in the old tree."""
            parent, offered, forced = len(tokens) - 1, children[node], matcher.compute_ff_tokens()
            if forced:
                pays = forced[0] in offered or chances[parent] >= _LEAST_CHANCE
                offered = {forced[0]: offered.get(forced[0])} if pays else {}
            for token, child in offered.items():
                fits = depth < room and len(tokens) < most and token not in self.ends
                if fits and matcher.try_consume_tokens([token]):
                    tokens.append(token)
                    parents.append(parent)
                    chances.append(chances[parent] * (1 if forced else steps[child or 0]))
                    sources.append(tree.source_of(child) if child else "cache")
                    extend(child, depth + 1)
                    matcher.rollback(1)

        extend(0, 0)
        source = "none" if len(tokens) == 1 else tree.source if len(tree) > 1 else "cache"
        return Tree(tokens, parents, source, chances, sources)


class GrammarCompiler:
    """For one model. Making it takes up to a second."""

    def __init__(self, tokenizer: Any, logit_count: int, generation_config: Any) -> None:
        if tokenizer is None:
            raise HVDError("This decoder has no tokenizer, and a schema needs it; pass one.")
        ends = generation_config.eos_token_id
        ends = tokenizer.eos_token_id if ends is None else ends
        if ends is None:
            raise HVDError("A schema needs an end token; set generation_config.eos_token_id.")
        self._ends: list[int] = torch.as_tensor(ends).flatten().tolist()
        try:
            size = max(logit_count, len(tokenizer))
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, size, self._ends)
        except ValueError as error:
            raise HVDError(
                f"llguidance cannot read this tokenizer ({first_line(error)}); drop the schema."
            ) from error

    def bytes_of(self, token: int) -> bytes:
        """They may be a part of a character."""
        return self._tokenizer.decode_bytes([token])

    def free(self) -> Grammar:
        """One that allows any text, until it is told to follow another."""
        return Grammar(self._tokenizer, self._ends)

    def compile(self, lark: str) -> Grammar:
        """`lark` is the right side of the first rule. Further rules may follow on their lines."""
        matcher = llguidance.LLMatcher(self._tokenizer, f"start: {lark}", log_level=0)
        if matcher.is_error():
            cause = first_line(ValueError(matcher.get_error()))
            raise HVDError(f"Cannot use the JSON schema ({cause}); correct or simplify it.")
        return Grammar(self._tokenizer, self._ends, matcher)

    def of_schema(self, schema: Schema) -> Grammar:
        """A keyword that no grammar can enforce is refused."""
        _ = schema.validator
        return self.compile(self.json_rule(schema.given, is_strict=True))

    def json_rule(self, schema: Mapping[str, Any], is_strict: bool) -> str:
        """Unless it is strict, what no grammar can enforce is left to `Schema.check`."""
        options = {**_SPACING, "lenient": not is_strict}
        try:
            options |= schema.get("x-guidance", {})
            enforced = self._enforceable(schema, is_strict) | {"x-guidance": options}
            rule = f"%json {json.dumps(enforced, allow_nan=False)}"
        except (TypeError, ValueError, RecursionError) as error:
            raise HVDError(f"The schema is not JSON ({first_line(error)}); correct it.") from error
        if is_strict or self._can_compile(rule):
            return rule
        kind = {"type": "object"} if schema.get("type") == "object" else {}
        return f"%json {json.dumps(kind | {'x-guidance': _SPACING})}"

    def _enforceable(self, schema: Any, is_strict: bool) -> Any:
        if isinstance(schema, list):
            return [self._enforceable(it, is_strict) for it in schema]
        if not isinstance(schema, Mapping):
            return schema
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            listed = value if key == "enum" and isinstance(value, list) else [value]
            if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
                kept[key] = {name: self._enforceable(it, is_strict) for name, it in value.items()}
            elif key in (*_BOUNDS, "const", "enum") and any(map(_is_inexact, listed)):
                if key not in _BOUNDS and all(type(it) is int for it in listed):
                    kept["type"] = "integer"
            elif key == "pattern" and not is_strict:
                if self._can_compile(f"%json {json.dumps({'type': 'string', key: value})}"):
                    kept[key] = value
            else:
                kept[key] = value if key in _LITERALS else self._enforceable(value, is_strict)
        return kept

    def _can_compile(self, rule: str) -> bool:
        return not llguidance.LLMatcher(self._tokenizer, f"start: {rule}", log_level=0).is_error()


def literal(text: str) -> str:
    """As a part of a rule."""
    return json.dumps(text, ensure_ascii=False)


def _is_inexact(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) > _EXACT_INTEGERS


def _check(matcher: llguidance.LLMatcher) -> None:
    if matcher.is_error():
        cause = first_line(ValueError(matcher.get_error()))
        raise HVDError(f"The output cannot go on within its schema ({cause}); simplify it.")
