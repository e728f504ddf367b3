"""Turns a request's tokens into text as they come, and watches for stop strings."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

_UNFINISHED = "\ufffd"  # how a tokenizer writes the first bytes of a character
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens
_CLEANED = 3  # the clean-up drops a space for the sake of up to so many characters, as in " n't"


class Transcript:
    """`text` is the part of the tokenizer's decoding that no later token can change."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str],
        skips_special: bool = True,
        before: Sequence[int] = (),
        silent: Sequence[int] = (),
    ) -> None:
        """The text continues that of the tokens `before`. `silent` tokens add nothing to it."""
        self.text = ""
        self.starts: list[int] = []  # where each token begins, or the character that it is in
        self.ends: list[int] = []  # the text's length after each token
        self._tokenizer, self._skips_special = tokenizer, skips_special
        self._stops, self._silent = stops, silent
        self._longest = max(map(len, stops), default=0)
        # A token's text can depend on the one before, so the last piece is decoded again.
        self._context = self._whole_characters(before) if before else []
        self._waiting: list[int] = []
        self._piece = ""  # the text of those that wait, should the output end here
        self._is_in_bytes = False
        self.is_cut = False

    def add(self, tokens: Sequence[int]) -> bool:
        """Take in the last of `tokens`. Returns whether it completes a stop string."""
        if tokens[-1] not in self._silent:
            self._waiting.append(tokens[-1])
        known = len(self._decode(self._context))
        piece = self._decode(self._context + self._waiting)[known:]
        is_byte = _BYTE.fullmatch(self._tokenizer.convert_ids_to_tokens(tokens[-1]) or "")
        if is_byte or piece != self._piece:  # a skipped token does not end a run of bytes
            self._is_in_bytes = bool(is_byte)
        unchanged = commonprefix([self._piece, piece.rstrip(_UNFINISHED)])  # noqa: RUF071
        self.starts.append(max([len(self.text) + len(unchanged), *self.starts[-1:]]))
        self._piece = piece
        earlier = self.text[max(0, len(self.text) - self._longest) :]
        searched = earlier + piece.rstrip(_UNFINISHED)
        if found := [searched.index(stop) for stop in self._stops if stop in searched]:
            cut = len(self.text) - len(earlier) + min(found)
            self.text, self.is_cut = (self.text + piece)[:cut], True
        elif piece and not self._may_change():
            self.text += piece
            self._context, self._waiting, self._piece = self._waiting, [], ""
        self.ends.append(len(self.text))
        return self.is_cut

    def add_as(self, text: str) -> None:
        """Take in a token that is written as `text`, whatever the tokenizer would make of it."""
        self.starts.append(len(self.text) + len(self._piece))
        self.text += self._piece + text
        self._context, self._waiting, self._piece = self._waiting or self._context, [], ""
        self._is_in_bytes = False
        self.ends.append(len(self.text))

    def settled(self) -> int:
        """How much of the text can no longer turn out to be a stop string."""
        return start_of_stop(self.text, self._stops)

    def finish(self) -> None:
        if not self.is_cut:
            self.text += self._piece
            self.ends[-1] = len(self.text)

    def _whole_characters(self, tokens: Sequence[int]) -> list[int]:
        """The last few tokens, from where a character begins."""
        tails = (list(tokens[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        return next((tail for tail in tails if _UNFINISHED not in self._decode(tail)), [])

    def _may_change(self) -> bool:
        # One bad byte token spoils its whole run, even the characters that were complete.
        if self._is_in_bytes or self._piece.endswith(_UNFINISHED):
            return True
        if not self._tokenizer.clean_up_tokenization_spaces:
            return False
        raw = self._decode(self._context + self._waiting, clean_up_tokenization_spaces=False)
        return " " in raw[-_CLEANED:]

    def _decode(self, tokens: list[int], **options: bool) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=self._skips_special, **options
        )
        return text


def start_of_stop(text: str, stops: Sequence[str]) -> int:
    """Where the text's end begins like a stop string, or else its length."""
    for start in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return start
    return len(text)
