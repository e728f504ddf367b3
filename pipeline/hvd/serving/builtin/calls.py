"""A client's call, and each of its choices, while the server works on them."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hvd.cache.suffix_cache import Hints
from hvd.requests.prepared import transcribed
from hvd.requests.request import Logprobs, Request
from hvd.requests.rules import Rules
from hvd.serving.builtin.protocol import ApiError, Body
from hvd.serving.builtin.replies import Reply, ReplyParser


class Delta(NamedTuple):
    """What a step has added to a choice."""

    choice: "Choice"
    reply: Reply
    tokens: Sequence[int]
    logprobs: Sequence[Logprobs]
    finish_reason: str | None


@dataclass(eq=False)
class Choice:
    index: int
    prompt: list[int]
    hints: Hints
    parser: ReplyParser
    make_rules: Callable[[], Rules]  # which uses the device, and so waits for the engine's thread
    top_logprobs: int | None
    skips_special: bool
    request: Request = field(init=False)
    output: list[int] = field(default_factory=list)  # as far as it is reported
    finish_reason: str | None = None

    def start(self, tokenizer: Any) -> None:
        rules, self._transcript = transcribed(self.make_rules(), tokenizer, self.skips_special)
        self.request = Request(list(self.prompt), rules, [], self.hints, self.top_logprobs)
        self._sent = 0  # characters

    @property
    def is_intact(self) -> bool:
        """False if a step failed while it added tokens to this request."""
        return len(self.request.tokens) == len(self.prompt) + len(self.request.output)

    def news(self) -> Delta | None:
        """Its last cycle, unless that has been reported."""
        if len(self.request.tokens) == len(self.prompt) + len(self.output):
            return None
        cycle, transcript = self.request.cycles[-1], self._transcript
        if reason := cycle.finish_reason:
            transcript.finish()
        settled = max(self._sent, len(transcript.text) if reason else transcript.settled())
        reply, self._sent = self.parser.feed(transcript.text[self._sent : settled], reason), settled
        self.output += cycle.tokens
        self.finish_reason = (
            "tool_calls" if reason == "stop" and self.parser.whole.calls else reason
        )
        return Delta(self, reply, cycle.tokens, cycle.logprobs, self.finish_reason)

    def whole(self) -> Delta:
        logprobs = [each for cycle in self.request.cycles for each in cycle.logprobs]
        return Delta(self, self.parser.whole, self.output, logprobs, self.finish_reason)


@dataclass(eq=False)
class Call:
    body: Body
    choices: list[Choice]
    key: str | None  # the API key, which names its tenant
    session: str | None  # if the client has named it
    deliver: Callable[[Delta | None], object]  # is given a stream's deltas, and None at the end
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: float = field(default_factory=time.time)
    error: ApiError | None = None
