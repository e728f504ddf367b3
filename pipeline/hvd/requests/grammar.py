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

Schema = Mapping[str, Any]

# Free whitespace lets a model fill its limit with spaces, and leaves no token forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LEAST_CHANCE = 0.3  # that a node is reached, for the forced tokens after it to be worth adding


class Grammar:
    """One request's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, ends: Sequence[int]) -> None:
        self._matcher, self.ends = matcher, ends

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.ends)

    def mask(self, ids: Tensor, scores: Tensor) -> Tensor:
        """A logits processor, for the position after the last token that `advance` has seen."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        self._check()
        banned = (allowed[: scores.shape[1]] == 0).to(scores.device, non_blocking=True)
        return scores.masked_fill(banned, -torch.inf)

    def advance(self, token: int) -> None:
        if token not in self.ends:
            self._matcher.consume_token(token)
            self._check()

    def fit_draft(self, tree: Tree, room: int) -> Tree:
        """The tree without the tokens that are forbidden, and with those that are forced."""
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

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = first_line(ValueError(self._matcher.get_error()))
            raise HVDError(f"The output cannot go on within its schema ({cause}); simplify it.")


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

    def compile(self, *alternatives: Sequence[str | Schema]) -> Grammar:
        """Each alternative is a row of literal texts and of JSON schemas."""
        rule = " | ".join(" ".join(map(_as_lark, parts)) for parts in alternatives)
        matcher = llguidance.LLMatcher(self._tokenizer, f"start: {rule}", log_level=0)
        if matcher.is_error():
            cause = first_line(ValueError(matcher.get_error()))
            raise HVDError(f"Cannot use the JSON schema ({cause}); correct or simplify it.")
        return Grammar(matcher, self._ends)


def _as_lark(part: str | Schema) -> str:
    try:
        if isinstance(part, str):
            return json.dumps(part, ensure_ascii=False)
        options = {**_SPACING, **part.get("x-guidance", {})}
        return f"%json {json.dumps({**part, 'x-guidance': options}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise HVDError(f"The schema is not JSON ({first_line(error)}); correct it.") from error
