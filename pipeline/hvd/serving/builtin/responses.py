"""Writes a call's answer as OpenAI's API does, whole or in chunks."""

from collections.abc import Iterator, Sequence
from typing import Any

from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.calls import Call, Choice, Delta
from hvd.serving.builtin.protocol import ChatBody
from hvd.serving.builtin.replies import Reply

Json = dict[str, Any]
_PREDICTED_RUN = 4  # tokens; shorter runs are shared by chance


class ResponseWriter:
    def __init__(self, call: Call, backend: Backend) -> None:
        self._call, self._backend, self._body = call, backend, call.body
        self._is_chat = isinstance(call.body, ChatBody)
        self._offsets = dict.fromkeys(call.choices, 0)  # in the text, for a completion's logprobs
        self._begun: set[Choice] = set()

    def whole(self) -> Json:
        choices = [self._choice(choice.whole(), is_chunk=False) for choice in self._call.choices]
        return self._wrapped(choices, False) | self._prompt_ids() | {"usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        for choice in self._call.choices if self._is_chat else ():
            opening = {"index": choice.index, "delta": {"role": "assistant", "content": ""}}
            yield self._wrapped([opening | {"finish_reason": None}], True) | self._prompt_ids()

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.reply or delta.finish_reason or delta.logprobs or self._body.return_token_ids:
            yield self._wrapped([self._choice(delta, is_chunk=True)], True)

    def last_chunks(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._wrapped([], True) | {"usage": self._usage()}

    def _wrapped(self, choices: list[Json], is_chunk: bool) -> Json:
        kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        return {
            "id": ("chatcmpl-" if self._is_chat else "cmpl-") + self._call.id,
            "object": kind if self._is_chat else "text_completion",
            "created": int(self._call.created),
            "model": self._backend.names[0],
            "choices": choices,
        }

    def _prompt_ids(self) -> Json:
        wanted = self._is_chat and self._body.return_token_ids
        return {"prompt_token_ids": self._call.choices[0].prompt} if wanted else {}

    def _choice(self, delta: Delta, is_chunk: bool) -> Json:
        choice = delta.choice
        fields: Json = {"index": choice.index, "finish_reason": delta.finish_reason}
        fields["logprobs"] = self._logprobs(delta) if delta.logprobs else None
        if not self._is_chat:
            fields["text"] = delta.reply.content
        elif is_chunk:
            fields["delta"] = _parts(delta.reply)
        else:
            fields["message"] = as_message(delta.reply)
        if self._body.return_token_ids:
            fields["token_ids"] = delta.tokens
            if not self._is_chat and choice not in self._begun:
                fields["prompt_token_ids"] = choice.prompt
        self._begun.add(choice)
        return fields

    def _logprobs(self, delta: Delta) -> Json:
        entries = [
            self._entry(token, own.chosen) | {"top_logprobs": [self._entry(*it) for it in own.top]}
            for token, own in delta.logprobs
        ]
        if self._is_chat:
            return {"content": entries}
        offsets = [self._offsets[delta.choice]]
        for entry in entries:
            offsets.append(offsets[-1] + len(entry["token"]))
        self._offsets[delta.choice] = offsets.pop()
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {it["token"]: it["logprob"] for it in [*entry["top_logprobs"][::-1], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        data = self._backend.runtime.grammars.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        choices = self._call.choices
        firsts, output = choices[:: self._body.n], sum(len(choice.output) for choice in choices)
        prompt = sum(len(choice.prompt) for choice in firsts)
        cached = sum(min(it.request.cached_tokens, len(it.prompt)) for it in firsts)
        accepted = sum(map(_predicted_tokens, choices))
        rejected = sum(len(choice.hints.prediction) for choice in choices) - accepted
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


def as_message(reply: Reply) -> Json:
    calls = [{key: it for key, it in call.items() if key != "index"} for call in reply.calls]
    empty = {"role": "assistant", "content": None if calls else ""}
    return empty | _parts(Reply(reply.content, reply.reasoning, calls))


def _parts(reply: Reply) -> Json:
    names = {
        "content": reply.content,
        "reasoning_content": reply.reasoning,
        "tool_calls": reply.calls,
    }
    return {name: part for name, part in names.items() if part}


def _predicted_tokens(choice: Choice) -> int:
    """Those that the prediction and the output share in runs. It does not depend on the drafts."""
    prediction, output = list(choice.hints.prediction), choice.output
    run = min(_PREDICTED_RUN, len(prediction), len(output))

    def runs(tokens: Sequence[int]) -> list[tuple[int, ...]]:
        return list(zip(*(tokens[start:] for start in range(run)), strict=False))

    def covered(tokens: Sequence[int], other: Sequence[int]) -> int:
        known = set(runs(other))
        starts = (start for start, each in enumerate(runs(tokens)) if each in known)
        return len({start + offset for start in starts for offset in range(run)})

    return min(covered(prediction, output), covered(output, prediction))
