"""Makes a request out of what a caller gives."""

import operator
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any, cast

from hvd.base.errors import HVDError
from hvd.cache.suffix_cache import Hints
from hvd.requests.chat import Chat, TooLong
from hvd.requests.hints import known_ids, prediction_ids, rewritten_results
from hvd.requests.options import Options
from hvd.requests.request import Request
from hvd.requests.results import Piece, Result, result_of
from hvd.requests.rules import Rules
from hvd.requests.transcript import Transcript
from hvd.requests.turns import Message

Prompt = str | Sequence[Message] | Sequence[int]
_MOST_PREDICTED = 2**17  # tokens


class PreparedRequest:
    """A request, with what turns its tokens into text."""

    def __init__(
        self,
        prompt: Prompt,
        options: Options,
        chat: Chat | None,
        rules_for: Callable[[list[int]], Rules],
        streams: bool = False,
        limit: int = sys.maxsize,  # a prompt far past it is refused before it is read
        vocabulary: int = 2**31,
    ) -> None:
        ids = encode_prompt(prompt, chat, options, limit)
        rules, self._chat, self._transcript = rules_for(ids), chat, None
        if rules.stop_strings or streams:
            tokenizer = _need(chat, "stop strings and streams need it").tokenizer
            rules, self._transcript = transcribed(rules, tokenizer)
        hints = find_hints(prompt, options, chat, vocabulary, limit)
        self.request, self._schema = Request(ids, rules, hints=hints), options.checked_schema

    def result(self) -> Result:
        text = None
        if self._transcript and self._transcript.is_cut:
            text = self._transcript.text
        elif self._chat:
            text = self._chat.tokenizer.decode(self.request.output, skip_special_tokens=True)
        if self._schema and self.request.finish_reason == "stop":
            self._schema.check(text or "")
        return result_of(self.request, text)

    def pieces(self, steps: Generator[None, None, None]) -> Generator[Piece, None, Result]:
        """A piece for each token that adds text, once no stop string can claim it."""
        transcript, sources = self._transcript, []
        assert transcript
        token = sent = 0
        with closing(steps):
            for _ in steps:
                cycle = self.request.cycles[-1]
                sources += cycle.sources
                if cycle.finish_reason:
                    transcript.finish()
                settled = len(transcript.text) if cycle.finish_reason else transcript.settled()
                while sent < settled:
                    end = min(settled, transcript.ends[token])
                    if end > sent:
                        yield Piece(transcript.text[sent:end]).by(sources[token])
                    sent = max(sent, end)
                    token += transcript.ends[token] <= sent
        return self.result()


def transcribed(
    rules: Rules, tokenizer: Any, skips_special: bool = True, before: Sequence[int] = ()
) -> tuple[Rules, Transcript]:
    """Rules under which each token goes into a transcript, and its stop strings end the request."""
    stops, added = rules.stop_strings, tokenizer.added_tokens_decoder.items()
    # Special tokens leave no text to stop at.
    ends = [*rules.ends, *(id_ for id_, token in added if token.special and token.content in stops)]
    transcript = Transcript(tokenizer, stops, skips_special, before, () if skips_special else ends)
    return replace(rules, ends=ends, stops=[transcript.add]), transcript


def find_hints(
    prompt: Prompt, options: Options, chat: Chat | None, vocabulary: int, limit: int
) -> Hints:
    hints = Hints()
    if options.prediction is not None:
        most = min(limit, _MOST_PREDICTED)
        hints = Hints(prediction_ids(options.prediction, chat, vocabulary, most))
    if chat and isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping):
        passages = rewritten_results(cast(Sequence[Message], prompt))
        hints = hints._replace(passages=[known_ids(it, chat, vocabulary) for it in passages])
    return hints


def encode_prompt(prompt: Any, chat: Chat | None, options: Options, limit: int) -> list[int]:
    if hasattr(prompt, "tolist"):
        prompt = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
    if isinstance(prompt, Sequence) and not prompt:
        return []
    if isinstance(prompt, Sequence) and all(isinstance(turn, Mapping) for turn in prompt):
        return _need(chat, "chat messages need it").encode_messages(prompt, options.tools, limit)
    if options.tools:
        raise HVDError("Tools go into the chat template; give the prompt as chat messages.")
    if isinstance(prompt, str):
        return _need(chat, "text needs it").encode_text(prompt, limit)
    if isinstance(prompt, Sequence) and len(prompt) > limit and isinstance(prompt[0], Integral):
        raise TooLong(str(len(prompt)), limit)
    if isinstance(prompt, Sequence) and all(isinstance(token, Integral) for token in prompt):
        return [operator.index(token) for token in prompt]
    raise HVDError("Give one prompt: text, a list of chat messages, or a list of token ids.")


def _need(chat: Chat | None, why: str) -> Chat:
    if chat is None:
        raise HVDError(f"This decoder has no tokenizer, and {why}; pass one to Decoder.")
    return chat
