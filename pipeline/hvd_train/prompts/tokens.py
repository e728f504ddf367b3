"""Encodes texts that begin alike, without encoding their common beginning again."""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from hvd.cache.automaton import Ints
from hvd.requests.chat import Chat
from hvd_train.common.corpus import common_length

_OVERLAP_CHARS = 256
_AGREEING_TOKENS = 8
_PIECE_CHARS = 2**20  # a tokenizer takes over a hundred bytes of memory for each character
# Texts that seldom merge with what follows them.
_ANCHORS = ("\n", "0", "\x00")


@dataclass(frozen=True)
class Encoded:
    text: str = ""
    ids: Ints = field(default_factory=lambda: np.empty(0, np.int32))


def encode_after(chat: Chat, known: Encoded, text: str) -> Encoded:
    """The ids that encoding all of `text` would give."""
    shared = common_characters(known.text, text)
    if shared < len(known.text) - shared:
        known, shared = Encoded(), 0
    while known.text != text:
        known = _splice(chat, known, text[: shared + _PIECE_CHARS], shared)
        shared = len(known.text)
    return known


def encode_continuation(chat: Chat, prompt: str, text: str) -> Ints:
    """The ids of `text` as it follows a prompt. Encoded alone, it may gain a leading space."""
    for before in (prompt[-_OVERLAP_CHARS // 4 :], *_ANCHORS):
        known = Encoded(before, _encode(chat, before))
        if len(text) <= _PIECE_CHARS:
            ids = _encode(chat, before + text)
        else:
            ids = encode_after(chat, known, before + text).ids
        if common_length(known.ids, ids) == len(known.ids):
            return ids[len(known.ids) :]
    return encode_after(chat, Encoded(), text).ids


def common_characters(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _splice(chat: Chat, known: Encoded, text: str, shared: int) -> Encoded:
    """Encodes both texts from a little before they part.

    A cut changes the tokens near it. Where the old text's tokens agree again with the known ones,
    its effect has ended, and the new text's tokens are right too.
    """
    overlap = _OVERLAP_CHARS
    while overlap < shared:
        old, new = (_encode(chat, each[shared - overlap :]) for each in (known.text, text))
        same = common_length(old, new)
        replaced = len(old) - same
        if common_length(old[::-1], known.ids[::-1][: len(old)]) >= replaced + _AGREEING_TOKENS:
            kept = known.ids[: len(known.ids) - replaced]
            return Encoded(text, np.concatenate([kept, new[same:]]))
        overlap *= 8
    return Encoded(text, _encode(chat, text))


def _encode(chat: Chat, text: str) -> Ints:
    """The tokenizer's backend takes half the time on short texts."""
    backend = getattr(chat.tokenizer, "backend_tokenizer", None)
    if backend and not (backend.truncation or backend.padding):
        with suppress(TypeError, UnicodeError):  # `chat` says what is wrong with the text
            [encoded] = backend.encode_batch_fast([text], add_special_tokens=False)
            return np.array(encoded.ids, np.int32)
    return np.array(chat.encode(text), np.int32)
