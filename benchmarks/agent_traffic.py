"""Replays an agent's logged sessions against a server, and times each call."""

import json
import time
from itertools import islice
from typing import NamedTuple

from hvd.requests.chat import _calls_as_text, _normalised


class Timing(NamedTuple):
    first_token: float  # seconds
    seconds: float
    usage: dict
    text: str


def read_sessions(path, turns):
    """From tau-bench's runs: the first calls of one run for each task that has so many.

    Tool calls are written as text, so that every server's template makes the same prompt.
    """
    sessions = {}
    for line in path.read_text().splitlines():
        row = json.loads(line)
        messages = _calls_as_text([_normalised(message) for message in row["traj"]])
        answers = (at for at, message in enumerate(messages) if message["role"] == "assistant")
        if len(calls := [messages[:at] for at in islice(answers, turns)]) == turns:
            sessions.setdefault(row["task_id"], calls)
    return list(sessions.values())


def opening(session):
    """A call that leaves the system prompt in the cache, as on a server that has been running."""
    return [session[0][0], {"role": "user", "content": "Hello"}]


def ask(http, messages, most, key="", **options):
    body = {"messages": messages, "max_tokens": most, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **options}
    headers = {"authorization": f"Bearer {key}"} if key else {}
    started, first, text, usage = time.perf_counter(), None, "", None
    with http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                text += "".join(it["delta"].get("content") or "" for it in chunk["choices"])
                usage = chunk.get("usage") or usage
                if text and first is None:
                    first = time.perf_counter() - started
    seconds = time.perf_counter() - started
    return Timing(first or seconds, seconds, usage, text)
