"""Renders the calls of a logged session under the target's template."""

from contextlib import suppress

from hvd.base.errors import HVDError
from hvd.requests.chat import Chat
from hvd_train.prompts.tokens import common_characters
from hvd_train.workloads.conversation import Message, Tool

_LONG_HISTORY = 16  # messages
_OPENING_CHARS = 100  # more than a template writes to open an answer


class PromptRenderer:
    """Renders a long session in linear time, by leaving out the middle of its history.

    The short history is rendered with and without the new messages. If the template only appends
    to it, the same text is appended to the last whole prompt.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._messages: list[Message] = []
        self._tools: list[Tool] | None = None
        self._text = ""

    def render(self, messages: list[Message], tools: list[Tool] | None) -> str:
        known = len(self._messages)
        goes_on = known > _LONG_HISTORY and messages[:known] == self._messages
        text = self._extended(messages[known:]) if goes_on and tools == self._tools else None
        self._text = text or self._chat.render(messages, tools)
        self._messages, self._tools = messages, tools
        return self._text

    def _extended(self, new: list[Message]) -> str | None:
        answers = [at for at, each in enumerate(self._messages) if each["role"] == "assistant"]
        if len(answers) < 3:
            return None
        recent = self._messages[answers[-1] :]
        # A user's message makes templates strip reasoning, as far back as the one before it.
        roles = {each["role"] for each in new}
        if "system" in roles or ("user" in roles and recent[-1]["role"] != "user"):
            return None
        opening = self._messages[: answers[0]]
        with suppress(HVDError):
            first, before, after = (
                self._chat.render(opening + more, self._tools)
                for more in ([], recent, recent + new)
            )
            cut = min(common_characters(before, each) for each in (first, self._text))
            kept = common_characters(before, after)
            if self._text.endswith(before[cut:]) and kept > max(cut, len(before) - _OPENING_CHARS):
                return self._text[: len(self._text) - len(before) + kept] + after[kept:]
        return None
