"""Checks and encodes a request's body. This runs beside the engine, and so stays off the device."""

import inspect
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from hvd.base.errors import HVDError
from hvd.requests.chat import Chat, TooLong, Tools
from hvd.requests.options import Options
from hvd.requests.penalties import Penalties
from hvd.requests.prepared import encode_prompt, find_hints, transcribed
from hvd.requests.rules import Decoding, Rules
from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.calls import Choice
from hvd.serving.builtin.errors import ApiError
from hvd.serving.builtin.protocol import Body, ChatBody, CompletionBody, Tool
from hvd.serving.builtin.replies import ReplyParser
from hvd.targets.model import Model

if TYPE_CHECKING:
    from hvd.requests.grammar import Grammar

_TOO_LONG = "context_length_exceeded"
_LEAST_TOP_P = 1e-9  # which keeps the best token alone


def prepare_choices(body: Body, backend: Backend) -> list[Choice]:
    """`n` for each prompt. Choice i samples with `seed` + i."""
    model, tokenizer, limit = backend.model, backend.tokenizer, backend.context_limit
    backend.check_name(body.model)
    if max(body.logit_bias, default=0) >= model.logit_count:
        raise ApiError(f"logit_bias has ids outside 0 to {model.logit_count - 1}.", "logit_bias")
    prompts: list[Any]
    if isinstance(body, ChatBody):
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs: true.", "top_logprobs")
        name, prompts = "messages", [[message.as_turn() for message in body.messages]]
        chat, tools = _chat_for(body, backend), [] if body.tool_choice == "none" else body.tools
        top_logprobs, one_call = (
            body.top_logprobs if body.logprobs else None,
            not body.parallel_tool_calls,
        )
    else:
        assert isinstance(body, CompletionBody)
        name, prompts, chat, tools = "prompt", body.prompt, backend.chat, []
        top_logprobs, one_call = body.logprobs, False
    options, grammar = (
        Options(tools=tools, prediction=body.prediction),
        _grammar(body, tools, backend),
    )
    reads_tags = isinstance(body, ChatBody) and not grammar
    needs_special = reads_tags and bool(getattr(tokenizer, "response_template", None))
    seed, choices = secrets.randbits(62) if body.seed is None else body.seed, list[Choice]()
    for prompt in prompts:
        with _blaming(name):
            ids = encode_prompt(prompt, chat, options, limit)
            most = _most_new_tokens(body, len(ids), limit)
            model.longest(ids, most)
        with _blaming("prediction"):
            hints = find_hints(prompt, options, chat, model.vocabulary, limit)
        before = () if isinstance(body, ChatBody) else ids  # a completion continues its text
        for _ in range(body.n):
            decoding = _decoding(body, model, len(ids), seed + len(choices), grammar)
            parser = ReplyParser(tools, one_call)
            if reads_tags:
                parser = ReplyParser.for_chat(tokenizer, ids, tools, one_call)
            rules = partial(_rules, model, ids, most, decoding, body.ignore_eos and not grammar)
            skips = body.skip_special_tokens and not needs_special
            text = partial(transcribed, tokenizer=tokenizer, skips_special=skips, before=before)
            choices.append(Choice(len(choices), ids, hints, parser, rules, text, top_logprobs))
    return choices


@contextmanager
def _blaming(option: str, part: str = "") -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except HVDError as error:
        code = _TOO_LONG if isinstance(error, TooLong) else None
        raise ApiError(f"{part or option}: {error}", option, code=code) from None


def _chat_for(body: ChatBody, backend: Backend) -> Chat:
    """A client may set the template's variables, but not the template."""
    tokenizer, variables = backend.tokenizer, dict(body.chat_template_kwargs)
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    if refused := variables.keys() & {*arguments, "self", "messages", "conversations"}:
        message = f"chat_template_kwargs cannot set {min(refused)}; remove it."
        raise ApiError(message, "chat_template_kwargs")
    if effort := body.reasoning_effort:
        if "reasoning_effort" in str(tokenizer.chat_template):
            variables["reasoning_effort"] = effort
        elif effort == "none":
            variables.setdefault("enable_thinking", False)
        else:
            message = "This model's template has no reasoning_effort; remove it."
            raise ApiError(message, "reasoning_effort", code="unsupported_parameter")
    return Chat(tokenizer, backend.template_options | variables) if variables else backend.chat


def _most_new_tokens(body: Body, prompt: int, limit: int) -> int:
    name = "max_completion_tokens" if getattr(body, "max_completion_tokens", 0) else "max_tokens"
    if prompt >= limit:
        raise TooLong(str(prompt), limit - 1)
    most: int = getattr(body, name) or limit
    if prompt + most > limit and name in body.model_fields_set:
        message = (
            f"The prompt's {prompt} tokens and {name} of {most} exceed the model's maximum "
            f"context length of {limit}; lower {name}, or shorten the prompt."
        )
        raise ApiError(message, name, code=_TOO_LONG)
    return min(most, limit - prompt)


def _grammar(body: Body, tools: Tools, backend: Backend) -> "Grammar | None":
    """A forced tool call is written as bare JSON. Beside a schema, any tool call is."""
    choice = body.tool_choice if isinstance(body, ChatBody) else "none"
    schema = body.response_format.wanted if body.response_format else None
    is_forced, functions = choice not in ("auto", "none"), [tool["function"] for tool in tools]
    if isinstance(choice, Tool):
        functions = [each for each in functions if each["name"] == choice.function.name]
    if is_forced and not functions:
        raise ApiError("tool_choice asks for a tool that is not among tools.", "tool_choice")
    if not is_forced and schema is None:
        return None
    answers: list[list[Any]] = []
    if schema is not None and body.response_format and not is_forced:
        answers = [[_as_strict_as(getattr(body.response_format.json_schema, "strict", 0), schema)]]
    compile_ = backend.runtime.grammars.compile
    try:
        return compile_(*answers, *map(_bare_call, functions))
    except HVDError:
        for each in functions:
            with _blaming("tools", f"tool {each['name']}"):
                compile_(_bare_call(each))
        with _blaming("response_format" if answers else "tools"):
            raise


def _bare_call(function: dict[str, Any]) -> list[Any]:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    name = json.dumps(function["name"], ensure_ascii=False)
    return [f'{{"name": {name}, "arguments": ', _as_strict_as(function.get("strict"), schema), "}"]


def _as_strict_as(is_strict: object, schema: dict[str, Any]) -> dict[str, Any]:
    """Unless it is strict, keywords that no grammar can enforce are left out."""
    return schema if is_strict else {"x-guidance": {"lenient": True}} | schema


def _decoding(
    body: Body, model: Model, prompt: int, seed: int, grammar: "Grammar | None"
) -> Decoding:
    """As in vLLM, a model that samples by default brings its own defaults."""
    config = model.generation_config

    def chosen(name: str, default: Any = None) -> Any:
        values = getattr(body, name), getattr(config, name) if config.do_sample else None, default
        return next((value for value in values if value is not None), None)

    penalties = body.presence_penalty, body.frequency_penalty, body.logit_bias
    return Decoding(
        temperature=float(chosen("temperature", 1)),
        top_k=max(0, chosen("top_k", 0)),
        top_p=_LEAST_TOP_P if body.top_p == 0 else chosen("top_p"),
        seed=seed % 2**63,
        stop=body.stop,
        grammar=grammar and grammar.copy(),
        processors=[Penalties(prompt, *penalties)] if any(penalties) else [],
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
    )


def _rules(model: Model, ids: list[int], most: int, decoding: Decoding, is_endless: bool) -> Rules:
    rules = model.rules_for(ids, most, decoding)
    return replace(rules, ends=()) if is_endless else rules
