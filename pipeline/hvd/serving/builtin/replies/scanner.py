"""Reads text that is still being written. A reader is a generator, which yields to wait."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], object]
Match = regex.Match[str]

NEVER = "(?!)"
_FILLED = regex.compile(r"\S")


class Scanner:
    """A pattern must not end in a part that more text could lengthen."""

    def __init__(self) -> None:
        self.text, self.at = "", 0  # a reader may move `at` back
        self.has_ended = False
        self.is_cut = False  # by the limit on tokens, so the model had more to say

    @property
    def unread(self) -> str:
        return self.text[self.at :]

    def peek(self, pattern: str) -> Reading[Match | None]:
        """The match that begins here."""
        while True:
            found = regex.match(pattern, self.text, pos=self.at, partial=not self.has_ended)
            if not found or not found.partial:
                return found
            yield

    def match(self, pattern: str) -> Reading[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.at = found.end()
        return found

    def until(self, pattern: str, write: Write = lambda text: None) -> Reading[Match | None]:
        """Reads past the next match, and writes the text before it as soon as that is certain."""
        compiled = regex.compile(pattern)
        while True:
            found = compiled.search(self.text, self.at, partial=not self.has_ended)
            start, self.at = self.at, found.start() if found else len(self.text)
            if self.at > start:
                write(self.text[start : self.at])
            if found and not found.partial:
                self.at = found.end()
                return found
            if self.has_ended:
                return None
            yield

    def is_at_end(self) -> Reading[bool]:
        """Whether the model ends its answer here, but for whitespace."""
        while not _FILLED.search(self.text, self.at):
            if self.has_ended:
                return not self.is_cut
            yield
        return False
