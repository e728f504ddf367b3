"""Turns a conversation into requests, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvd.base.errors import HVDError
from hvd.cache.automaton import Ints
from hvd.requests.chat import Chat
from hvd_train.workloads.conversation import Conversation

_CUT_MARK = "\n[...]\n"


@dataclass(frozen=True)
class Turn:
    """The prompt is the first `shared_prefix` tokens of the turn before, then `prompt_ids`."""

    shared_prefix: int
    prompt_ids: Ints
    logged_ids: Ints | None


class TurnEncoder:
    """Each assistant message answers a request, and so would one after the last message."""

    def __init__(self, chat: Chat, max_tokens: int, logged: bool) -> None:
        self._chat = chat
        self._max_tokens = max_tokens
        self._logged = logged

    def encode(self, conversation: Conversation) -> tuple[list[Turn], str | None]:
        """The turns that can be used, and what is wrong with the first that cannot."""
        messages, tools = conversation.messages, conversation.tools
        turns: list[Turn] = []
        previous = np.empty(0, np.int32)
        try:
            if conversation.context:
                messages = self._cut_to_fit(messages, tools, conversation.context)
            for end in self._request_ends(messages):
                text = self._chat.render(messages[:end], tools)
                ids = np.array(self._chat.encode(text), np.int32)
                self._check_length(len(ids))
                logged = self._answer(messages[: end + 1], tools, text) if self._logged else None
                shared = _common_length(previous, ids)
                turns.append(Turn(shared, ids[shared:].copy(), logged))
                previous = ids
        except HVDError as error:
            return turns, str(error)
        return turns, None

    def _request_ends(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        ends = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
        if self._logged and not ends:
            raise HVDError("It has no logged response; add one, or set traces.source=model.")
        if not self._logged and messages[-1]["role"] != "assistant":
            ends.append(len(messages))
        if not ends:
            raise HVDError("It has no message to answer; add a user message.")
        return ends

    def _check_length(self, tokens: int) -> None:
        if tokens == 0:
            raise HVDError("The prompt is empty; give some text.")
        if tokens > self._max_tokens:
            raise HVDError(
                f"The prompt is too long: {tokens} tokens, where {self._max_tokens} fit; shorten "
                "it, lower traces.max_new_tokens or raise prompts.max_tokens."
            )

    def _answer(self, messages: Sequence[dict[str, Any]], tools: Any, prompt: str) -> Ints:
        """What the model would have had to generate, up to the token that closes its turn."""
        whole = self._chat.render(messages, tools, to_answer=False)
        start = len(prompt)
        if not whole.startswith(prompt):  # the template opens a past answer unlike a new one
            pairs = enumerate(zip(prompt, whole, strict=False))
            start = next((at for at, (ours, theirs) in pairs if ours != theirs), len(whole))
        ids = self._chat.encode(whole[start:].rstrip())
        if not ids:
            raise HVDError("The chat template drops the logged response; use another template.")
        return np.array(ids, np.int32)

    def _cut_to_fit(
        self, messages: list[dict[str, Any]], tools: Any, context: str
    ) -> list[dict[str, Any]]:
        """Drop the middle of the context. The question and the template stay whole."""
        *earlier, last = messages
        kept = len(context)
        while kept > 0:
            tokens = len(self._chat.encode_messages(messages, tools))
            if tokens <= self._max_tokens:
                break
            kept = int(kept * min(0.99, self._max_tokens / tokens))
            shorter = context[: kept - kept // 2] + _CUT_MARK + context[len(context) - kept // 2 :]
            messages = [*earlier, {**last, "content": last["content"].replace(context, shorter, 1)}]
        return messages


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
