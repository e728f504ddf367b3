"""A request and its response in each row, for OpenAI's, Anthropic's or Gemini's API."""

from collections.abc import Iterable, Iterator
from typing import Any

from hvd_train.workloads.conversation import Call
from hvd_train.workloads.fields.answers import has_failed, open_response
from hvd_train.workloads.logs.calls import PROMPT_KEYS, Guard, api_call
from hvd_train.workloads.rows import Row, as_object, fold, pick, picks

_REQUEST_KEYS = ("request", "request_body", "body", "kwargs")
_RESPONSE_KEYS = ("response", "response_body", "response_obj", "chunks", "output", "completion")


def recognises(row: Row) -> bool:
    if not picks(row.values, (*_RESPONSE_KEYS, "error")):
        return False
    request = _request(row.values)
    if request is not row.values:
        return pick(request, *PROMPT_KEYS) is not None
    # Beside a bare prompt, only a whole response shows that the row is no dataset's.
    response = as_object(open_response(pick(row.values, *_RESPONSE_KEYS)))
    is_whole = "choices" in response or {"id", "model"} <= response.keys()
    return is_whole and pick(request, *PROMPT_KEYS) is not None


def read(rows: Iterable[Row], guard: Guard) -> Iterator[Call]:
    for row in rows:
        request = _request(row.values)
        logged = None if has_failed(row.values) else pick(row.values, *_RESPONSE_KEYS)
        response = open_response(logged)
        if request is not row.values:
            prompts = set(map(fold, PROMPT_KEYS))
            request = {k: v for k, v in row.values.items() if fold(k) not in prompts} | request
        yield api_call(row.source, request, response, format=_api(request, as_object(response)))


def _request(values: dict[str, Any]) -> dict[str, Any]:
    """The innermost request, or the row itself where its fields stand there."""
    for inner in map(as_object, picks(values, _REQUEST_KEYS)):
        if inner and pick(request := _request(inner), *PROMPT_KEYS) is not None:
            timing = {name: inner[name] for name in inner.keys() & {"timestamp", "headers"}}
            return timing | request
    return values


def _api(request: dict[str, Any], response: dict[str, Any]) -> str:
    if "contents" in request:
        return "gemini"
    if "messages" not in request and "input" in request:
        return "openai_responses"
    return "anthropic_messages" if response.get("type") == "message" else "openai_chat"
