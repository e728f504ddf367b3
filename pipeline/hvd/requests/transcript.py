"""Turns a request's tokens into text as they come, and watches for stop strings."""

from collections.abc import Sequence
from typing import Any

_UNFINISHED = "\ufffd"  # how a tokenizer writes the first bytes of a character


class Transcript:
    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.text = ""
        self.ends: list[int] = []  # the text's length after each token
        self._tokenizer = tokenizer
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        # A token's text can depend on the one before, so the last piece is decoded again.
        self._context: list[int] = []
        self._waiting: list[int] = []
        self.is_cut = False

    def add(self, tokens: Sequence[int]) -> bool:
        """Take in the last of `tokens`. Returns whether it completes a stop string."""
        self._waiting.append(tokens[-1])
        piece = self._pending()
        earlier = self.text[max(0, len(self.text) - self._longest) :]
        searched = earlier + piece.rstrip(_UNFINISHED)
        if found := [searched.index(stop) for stop in self._stops if stop in searched]:
            cut = len(self.text) - len(earlier) + min(found)
            self.text, self.is_cut = (self.text + piece)[:cut], True
        elif piece and not piece.endswith(_UNFINISHED):
            self.text += piece
            self._context, self._waiting = self._waiting, []
        self.ends.append(len(self.text))
        return self.is_cut

    def settled(self) -> int:
        """How much of the text can no longer turn out to be a stop string."""
        for start in range(max(0, len(self.text) - self._longest), len(self.text)):
            if any(stop.startswith(self.text[start:]) for stop in self._stops):
                return start
        return len(self.text)

    def finish(self) -> None:
        if not self.is_cut:
            self.text += self._pending()
            self.ends[-1] = len(self.text)

    def _pending(self) -> str:
        known = len(self._decode(self._context))
        return self._decode(self._context + self._waiting)[known:]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return text
