"""Makes a request out of what a caller gives."""

import operator
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from hvd.base.errors import HVDError
from hvd.engine.loop import Passes
from hvd.requests.chat import Chat, Message
from hvd.requests.options import Options
from hvd.requests.request import Request
from hvd.requests.results import Piece, Result, result_of
from hvd.requests.rules import warpers
from hvd.requests.sampling import Sampler, fresh_seed
from hvd.requests.transcript import Transcript
from hvd.targets.model import Model

Prompt = str | Sequence[Message] | Sequence[int]


class PreparedRequest(NamedTuple):
    """A request, with what turns its tokens into text."""

    request: Request
    chat: Chat | None
    transcript: Transcript | None

    def result(self) -> Result:
        text = None
        if self.transcript and self.transcript.is_cut:
            text = self.transcript.text
        elif self.chat:
            text = self.chat.tokenizer.decode(self.request.output, skip_special_tokens=True)
        return result_of(self.request, text)

    def pieces(self, passes: Passes) -> Generator[Piece, None, Result]:
        """A piece for each token that adds text, once no stop string can claim it."""
        transcript, sources = self.transcript, []
        assert transcript
        token = sent = 0
        with closing(passes):
            for _ in passes:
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


def make_order(
    model: Model,
    chat: Chat | None,
    prompt: Prompt,
    max_new_tokens: int,
    options: Options,
    *,
    number: int = 0,
    streams: bool = False,
) -> PreparedRequest:
    """`number` is its place in a batch."""
    ids = _encode(prompt, chat, options)
    rules = model.rules_for(ids, max_new_tokens)
    if sampling := warpers(options):
        seed = fresh_seed() if options.seed is None else options.seed + number
        sampler = Sampler(model.logit_count, model.target.device, options.temperature or 1, seed)
        rules = replace(rules, processors=[*rules.processors, *sampling], sampler=sampler)

    configured = model.generation_config.stop_strings or []
    stops = [*(options.stop or ()), *([configured] if isinstance(configured, str) else configured)]
    transcript = None
    if stops or streams:
        tokenizer = _need(chat, "stop strings and streams need it").tokenizer
        transcript = Transcript(tokenizer, stops)
        # Special tokens leave no text to stop at.
        added = tokenizer.added_tokens_decoder.items()
        ends = [number for number, token in added if token.special and token.content in stops]
        rules = replace(rules, ends=[*rules.ends, *ends], stops=[transcript.add])
    return PreparedRequest(Request(ids, rules), chat, transcript)


def _encode(prompt: Any, chat: Chat | None, options: Options) -> list[int]:
    if hasattr(prompt, "tolist"):
        prompt = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
    if isinstance(prompt, Sequence) and not prompt:
        return []
    if isinstance(prompt, Sequence) and all(isinstance(turn, Mapping) for turn in prompt):
        return _need(chat, "chat messages need it").encode_messages(prompt, options.tools)
    if options.tools:
        raise HVDError("Tools go into the chat template; give the prompt as chat messages.")
    if isinstance(prompt, str):
        return _need(chat, "text needs it").encode_text(prompt)
    if isinstance(prompt, Sequence) and all(isinstance(token, Integral) for token in prompt):
        return [operator.index(token) for token in prompt]
    raise HVDError("Give one prompt: text, a list of chat messages, or a list of token ids.")


def _need(chat: Chat | None, why: str) -> Chat:
    if chat is None:
        raise HVDError(f"This decoder has no tokenizer, and {why}; pass one to Decoder.")
    return chat
