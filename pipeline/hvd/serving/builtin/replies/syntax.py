"""How one model marks its reasoning and its calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import regex

from hvd.requests.grammar import literal

# No tokenizer writes half a surrogate pair, so these can stand for tokens in the text.
_FIRST_MARK = 0xD800
_THINK, _CALL = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Tag:
    """If the tokenizer has a token for it, only that token counts. Its spelling is then text."""

    spelling: str
    token: int | None
    mark: str  # how it stands in the text that is parsed

    @property
    def pattern(self) -> str:
        return regex.escape(self.mark)

    @property
    def rule(self) -> str:
        return literal(self.spelling) if self.token is None else f"<[{self.token}]>"


@dataclass(frozen=True)
class Syntax:
    tags: Mapping[str, Tag]  # by spelling
    think: Tag
    end_think: Tag
    call: Tag
    end_call: Tag
    is_xml: bool  # whether its calls are, and not JSON
    may_think: bool
    template: Any  # the tokenizer's response template, if that describes another form than ours
    special: Mapping[int, str]  # the special tokens' spellings

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        template = getattr(tokenizer, "response_template", None) or {}
        fields, chat_template = template.get("fields", {}), str(tokenizer.chat_template)
        reasoning: Any = next((fields[name] for name in REASONING_FIELDS if name in fields), {})
        around = reasoning.get("open"), reasoning.get("close")
        has_own = all(isinstance(it, str) for it in around)
        own = [it.strip() for it in (*(around if has_own else _THINK), *_CALL)]
        added = {it.content: token for token, it in tokenizer.added_tokens_decoder.items()}
        unescaped = str(fields).replace("\\", "")
        tags: dict[str, Tag] = {}
        for spelling in dict.fromkeys([*own, *(it for it in added if it in unescaped)]):
            mark = chr(_FIRST_MARK + len(tags)) if spelling in added else spelling
            tags[spelling] = Tag(spelling, added.get(spelling), mark)
        special = {
            token: it.content for token, it in tokenizer.added_tokens_decoder.items() if it.special
        }
        is_xml = "<function=" in chat_template + unescaped
        may_think = own[0] in added or own[0] in chat_template + unescaped
        foreign = template if template and not _is_our_form(fields) else None
        think, end_think, call, end_call = (tags[it] for it in own)
        return cls(tags, think, end_think, call, end_call, is_xml, may_think, foreign, special)

    def spelled(self, text: str) -> str:
        """With every tag that stands in it as text."""
        for tag in self.tags.values():
            text = text.replace(tag.mark, tag.spelling)
        return text


def _is_our_form(fields: Mapping[str, Any]) -> bool:
    """Our parser is preferred, since a template's patterns cut a value that quotes a tag."""

    def fits(name: str, field: Mapping[str, Any]) -> bool:
        opening = str(field.get("open", field.get("open_pattern", "")))
        if name == "tool_calls":
            is_json = field.get("content") == "json" and opening.strip() == _CALL[0]
            return is_json or (_CALL[0] in opening and "<function=" in opening)
        return _THINK[0] in opening if name in REASONING_FIELDS else not opening

    return all(fits(name, field) for name, field in fields.items())
