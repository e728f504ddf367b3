"""Finds text besides the prompt that an output may copy: a prediction, and rewritten tool results.

An agent reads a file as numbered lines or inside JSON, and writes it back bare or as a tool call's
argument. Those are other tokens, which the prompt's index would not match.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

from hvd.base.errors import HVDError
from hvd.requests.chat import Chat, Message, text_of

_CHARS_PER_TOKEN = 16  # more than text has on average
_MOST_RESULT_CHARS = 2**15  # of the newest results; encoding them delays the first token
_LINE_NUMBER = re.compile(r"^ *\d+(?:\t|→|[:|] ?)", re.MULTILINE)


def prediction_ids(given: Any, chat: Chat | None, vocabulary: int, most: int) -> list[int]:
    """From text, ids or OpenAI's `{"type": "content", "content": ...}`; cut to `most` tokens."""
    if isinstance(given, Mapping) and given.get("content") is not None:
        with suppress(KeyError, TypeError):
            given = text_of(given)
    if isinstance(given, str):
        if chat is None:
            raise HVDError("This decoder has no tokenizer; give the prediction as token ids.")
        # A hint must not fail a request, so what is not Unicode is replaced.
        return chat.encode(given[: most * _CHARS_PER_TOKEN].encode(errors="replace").decode())[
            :most
        ]
    if hasattr(given, "tolist"):
        given = (given[0] if given.ndim == 2 and len(given) == 1 else given).tolist()
    is_list = isinstance(given, Sequence) and not isinstance(given, bytes | bytearray)
    if not is_list or not all(isinstance(token, Integral) for token in given[:most]):
        raise HVDError("Give one prediction: text, or a list of token ids.")
    if not all(0 <= token < vocabulary for token in given[:most]):
        raise HVDError(
            f"The prediction has token ids outside 0 to {vocabulary - 1}; "
            "encode it with this model's tokenizer."
        )
    return [int(token) for token in given[:most]]


def rewritten_results(messages: Sequence[Message]) -> list[str]:
    """Oldest first. Only results of several lines count, and only forms that the prompt lacks."""
    forms: dict[str, None] = {}
    room = _MOST_RESULT_CHARS
    for message in reversed(messages):
        if message["role"] == "tool" and room > 0:
            for text in _texts(result := text_of(message)):
                if "\n" in text and room > 0:
                    bare, room = _LINE_NUMBER.sub("", text[:room]), room - len(text)
                    escaped = json.dumps(bare, ensure_ascii=False)[1:-1]
                    forms |= dict.fromkeys(it for it in (bare, escaped) if it not in result)
    return [form.encode(errors="replace").decode() for form in reversed(forms)]


def _texts(result: str) -> Iterator[str]:
    """The strings inside a result that is JSON, or else the result itself."""
    try:
        waiting = [json.loads(result)]
    except (RecursionError, ValueError):
        waiting = [result]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
