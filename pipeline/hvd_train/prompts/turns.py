"""Turns a conversation or a logged call into requests, as token ids."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hvd.base.errors import HVDError
from hvd.cache.automaton import Ints
from hvd.requests.chat import Chat, TooLong
from hvd.targets.loading import context_limit, tokenizer_fingerprint
from hvd_train.common.config import Config
from hvd_train.common.corpus import common_length
from hvd_train.common.target import target_config
from hvd_train.prompts.outputs import OutputEncoder, end_tokens
from hvd_train.prompts.rendering import PromptRenderer
from hvd_train.prompts.template import target_chat
from hvd_train.prompts.tokens import Encoded, encode_after
from hvd_train.workloads.conversation import Call, Conversation

_CUT_MARK = "\n[...]\n"
_MOST_CHARS_PER_TOKEN = 32  # on average, in any real document


@dataclass(frozen=True)
class Turn:
    """The prompt is the first `shared_prefix` tokens of the turn before, then `prompt_ids`."""

    shared_prefix: int
    prompt_ids: Ints
    logged_ids: Ints | None
    time: float | None


def prompt_limit(config: Config) -> int:
    """A prompt must leave room for the answer. Logs are only replayed, so they have no limit."""
    if config.is_logged:
        return sys.maxsize
    context = context_limit(target_config(config.target))
    if config.traces.max_new_tokens >= context:
        raise HVDError(
            f"traces.max_new_tokens leaves no room in the model's context of {context}; lower it."
        )
    return min(config.prompts.max_tokens or context, context - config.traces.max_new_tokens)


class TurnEncoder:
    """A logged call is one request.

    In any other conversation each assistant message answers a request, and so would one after the
    last message.
    """

    def __init__(
        self, chat: Chat, max_tokens: int, logged: bool, ends: Collection[int] = ()
    ) -> None:
        self.chat = chat
        self._max_tokens = max_tokens
        self._outputs = OutputEncoder(chat, ends) if logged else None
        self._renderer = PromptRenderer(chat)
        self._previous = Encoded()
        self._opening = Encoded()  # the last first turn, whose system prompt the next may share

    @classmethod
    def for_target(cls, config: Config) -> Self:
        ends = end_tokens(config.target) if config.is_logged else ()
        return cls(target_chat(config), prompt_limit(config), config.is_logged, ends)

    def encode(self, conversation: Conversation) -> tuple[list[Turn], str | None]:
        """The turns that can be used, and what is wrong with the first that cannot."""
        messages, tools = conversation.messages, conversation.tools
        turns: list[Turn] = []
        if not conversation.continues:
            self._previous = Encoded()
        try:
            if isinstance(conversation, Call) and self._can_use_ids(conversation):
                return [self._logged_turn(conversation)], None
            if isinstance(conversation, Call) and conversation.text_fault:
                return [], conversation.text_fault
            if conversation.context:
                messages = self._cut_to_fit(messages, tools, conversation.context)
            for end in self._request_ends(conversation):
                prompt = self._prompt(self._renderer.render(messages[:end], tools))
                logged = None
                if self._outputs:
                    logged = self._outputs.encode(prompt.text, messages[end], tools)
                shared = common_length(self._previous.ids, prompt.ids)
                turns.append(Turn(shared, prompt.ids[shared:].copy(), logged, conversation.time))
                self._previous = prompt
        except TooLong as error:
            return turns, (
                f"The prompt is too long: {error.tokens} tokens, where {self._max_tokens} fit; "
                "shorten it, lower traces.max_new_tokens or raise prompts.max_tokens."
            )
        except HVDError as error:
            return turns, str(error)
        return turns, None

    @cached_property
    def _fingerprint(self) -> str:
        return tokenizer_fingerprint(self.chat.tokenizer)

    def _can_use_ids(self, call: Call) -> bool:
        return bool(call.token_ids) and call.tokenizer == self._fingerprint

    def _logged_turn(self, call: Call) -> Turn:
        if not all(min(ids) >= 0 and max(ids) < 2**31 for ids in call.token_ids):
            raise HVDError("Its token ids are out of range.")
        prompt, output = (np.array(ids, np.int32) for ids in call.token_ids)
        if len(prompt) > self._max_tokens:
            raise TooLong(str(len(prompt)), self._max_tokens)
        shared = common_length(self._previous.ids, prompt)
        self._previous = Encoded(ids=prompt)
        return Turn(shared, prompt[shared:].copy(), output if self._outputs else None, call.time)

    def _request_ends(self, conversation: Conversation) -> list[int]:
        messages = conversation.messages
        first = max(1, len(messages) - 1) if isinstance(conversation, Call) else 1
        ends = [at for at in range(first, len(messages)) if messages[at]["role"] == "assistant"]
        if self._outputs and not ends:
            raise HVDError("It has no logged response; add one, or set traces.source=model.")
        if not self._outputs and not conversation.answer:
            ends.append(len(messages))
        if not ends:
            raise HVDError("It has no message to answer; add a user message.")
        return ends

    def _prompt(self, text: str) -> Encoded:
        self.chat.refuse_far_past(self._max_tokens, text)
        if self._previous.text:
            prompt = encode_after(self.chat, self._previous, text)
        else:
            prompt = self._opening = encode_after(self.chat, self._opening, text)
        if not len(prompt.ids):
            raise HVDError("The prompt is empty; give some text.")
        if len(prompt.ids) > self._max_tokens:
            raise TooLong(str(len(prompt.ids)), self._max_tokens)
        return prompt

    def _cut_to_fit(
        self, messages: list[dict[str, Any]], tools: Any, context: str
    ) -> list[dict[str, Any]]:
        """Drop the middle of the context. The question and the template stay whole."""
        *earlier, last = messages
        kept = min(len(context), _MOST_CHARS_PER_TOKEN * self._max_tokens)
        while True:
            if kept < len(context):
                start, end = context[: kept - kept // 2], context[len(context) - kept // 2 :]
                content = last["content"].replace(context, start + _CUT_MARK + end, 1)
                messages = [*earlier, {**last, "content": content}]
            tokens = len(encode_after(self.chat, Encoded(), self.chat.render(messages, tools)).ids)
            if tokens <= self._max_tokens or not kept:
                return messages
            kept = int(kept * min(0.99, self._max_tokens / tokens))
