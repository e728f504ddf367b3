"""Finds text besides the prompt that an output may copy: a prediction, and rewritten tool results.

An agent reads a file as numbered lines or inside JSON, and writes it back bare, as a tool call's
argument or in a patch. Those are other tokens, which the prompt's index would not match.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any

from hvd.base.errors import HVDError
from hvd.requests.chat import Chat
from hvd.requests.turns import Message, text_of

_CHARS_PER_TOKEN = 16  # more than text has on average
_MOST_RESULT_CHARS = 2**16  # about, in all forms; encoding them delays the first token
_LINE_NUMBER = re.compile(r"^ *\d+(?:\t|→|[:|] ?)", re.MULTILINE)
_PATCH = re.compile(r"^(?:@@|\*\*\* Begin Patch)", re.MULTILINE)
_PATCH_MARKS = re.compile(r"^(?:[+ ]|[-@*].*\n?)", re.MULTILINE)  # the rest is the new text


def prediction_ids(given: Any, chat: Chat | None, vocabulary: int, most: int) -> list[int]:
    """From text, ids or OpenAI's `{"type": "content", "content": ...}`; cut to `most` tokens."""
    if isinstance(given, Mapping) and given.get("content") is not None:
        with suppress(KeyError, TypeError):
            given = text_of(given)
    if isinstance(given, str):
        if chat is None:
            raise HVDError("This decoder has no tokenizer; give the prediction as token ids.")
        return known_ids(given[: most * _CHARS_PER_TOKEN], chat, vocabulary)[:most]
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


def known_ids(text: str, chat: Chat, vocabulary: int) -> list[int]:
    """A hint must not fail a request, even with broken Unicode or a token that the model lacks."""
    return [it for it in chat.encode(text.encode(errors="replace").decode()) if it < vocabulary]


def rewritten_results(messages: Sequence[Message]) -> list[str]:
    """Oldest first. Only texts of several lines count, and only forms that the prompt lacks."""
    texts = list(_shown_files(messages))
    # An agent that writes patches quotes a file's lines as context, or to remove them.
    starts = ["\n ", "\n-"] if any(is_patch for _, _, is_patch in texts) else []
    forms, room = list[str](), _MOST_RESULT_CHARS
    for text, shown, is_patch in reversed(texts):
        if room <= 0:
            break
        bare = (_PATCH_MARKS if is_patch else _LINE_NUMBER).sub("", text[:room])
        written = [bare, *(bare.replace("\n", start) for start in starts)]
        escaped = (json.dumps(form, ensure_ascii=False)[1:-1] for form in written)
        new = [form for form in dict.fromkeys([bare, *escaped]) if form not in shown]
        new = [form[: room // len(new) + 1] for form in new]
        forms, room = forms + new, room - sum(map(len, new))
    return list(dict.fromkeys(reversed(forms)))


def _shown_files(messages: Sequence[Message]) -> Iterator[tuple[str, str, bool]]:
    """Each text, what the prompt shows of it, and whether it is a patch that the agent wrote."""
    for message in messages:
        for call in message.get("tool_calls") or ():
            for text in _texts(call["function"].get("arguments")):
                if _PATCH.search(text):
                    yield text, "", True
        if message["role"] == "tool":
            result = text_of(message)
            yield from ((text, result, False) for text in _texts(result) if "\n" in text)


def _texts(given: Any) -> Iterator[str]:
    """The strings inside what is JSON, or else the text itself."""
    waiting = [given]
    with suppress(RecursionError, TypeError, ValueError):
        waiting = [json.loads(given)]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
