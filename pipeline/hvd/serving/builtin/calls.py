"""A client's call, and each of its choices, while the server works on them."""

import secrets
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hvd.cache.suffix_cache import Hints
from hvd.requests.request import Logprobs, Request
from hvd.requests.rules import Rules
from hvd.requests.transcript import Transcript
from hvd.serving.builtin.errors import ApiError
from hvd.serving.builtin.protocol import Body
from hvd.serving.builtin.replies import Reply, ReplyParser


class Delta(NamedTuple):
    """What a step has added to a choice."""

    choice: "Choice"
    reply: Reply
    tokens: Sequence[int]
    logprobs: Sequence[tuple[int, Logprobs]]  # of the tokens that the text is made of
    finish_reason: str | None


@dataclass(eq=False)
class Choice:
    index: int
    prompt: list[int]
    hints: Hints
    parser: ReplyParser
    make_rules: Callable[[], Rules]  # which uses the device, and so waits for the engine's thread
    transcribe: Callable[[Rules], tuple[Rules, Transcript]]
    top_logprobs: int | None
    request: Request = field(init=False)
    output: list[int] = field(default_factory=list)  # as far as it is reported
    finish_reason: str | None = None

    def start(self) -> None:
        rules, self._transcript = self.transcribe(self.make_rules())
        self.request = Request(list(self.prompt), rules, [], self.hints, self.top_logprobs)
        self._sent = 0  # characters
        self._logprobs, self._sent_logprobs = list[tuple[int, Logprobs]](), 0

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
        self._logprobs += zip(cycle.tokens, cycle.logprobs, strict=False)
        first, self._sent_logprobs = self._sent_logprobs, self._tokens_in_text()
        logprobs = self._logprobs[first : self._sent_logprobs]
        return Delta(self, reply, cycle.tokens, logprobs, self.finish_reason)

    def whole(self) -> Delta:
        logprobs = self._logprobs[: self._sent_logprobs]
        return Delta(self, self.parser.whole, self.output, logprobs, self.finish_reason)

    def _tokens_in_text(self) -> int:
        """So far. The end token and a stop string's tokens never are."""
        if self.finish_reason and not self._transcript.is_cut:
            return len(self.output) - (self.output[-1] in self.request.rules.ends)
        if not self._sent:
            return 0
        # A cut may shorten the text, so the last entry is out of order.
        ends = self._transcript.ends
        return 1 + bisect_left(ends, self._sent, hi=len(ends) - 1)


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

    @property
    def streams(self) -> bool:
        return self.body.stream
