"""Lines as `hvd serve --log` writes them."""

import json


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


def log_line(number, messages=None, answer=None, **changes):
    choice = {"message": answer or assistant(f"Answer {number}"), "finish_reason": "stop"}
    return {
        "hvd_log": 2,
        "time": 1.8e9 + number,
        "key": None,
        "session_id": f"session {number}",
        "model": "tiny",
        "revision": None,
        "dtype": "float32",
        "tokenizer": "unknown",
        "request": {"messages": messages or [user(f"Question {number}")]},
        "response": {"id": f"call {number}", "choices": [choice]},
        "prompt_token_ids": [1, 2, number % 250],
        "token_ids": [3, number % 250],
    } | changes


def _calling(arguments, name="f", call_id="c"):
    function = {"name": name, "arguments": arguments}
    return assistant(None, tool_calls=[{"id": call_id, "type": "function", "function": function}])


def _with_tool(parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"request": {"messages": [user("Hi")], "tools": [tool]}}


_HALF = "cut \ud83d"
_ODDITIES = {
    "a deep tool": _with_tool(nested(250)),
    "NaN in a tool": _with_tool({"minimum": float("nan")}),
    "deep arguments": {"answer": _calling(json.dumps(nested(250)))},
    "deep arguments in the history": {"messages": [user("a"), _calling(nested(250)), user("b")]},
    "broken arguments": {"messages": [user("a"), _calling('{"a'), user("b")]},
    "a call without a name": {"answer": _calling("{}", name="")},
    "a surrogate in the session": {"session_id": _HALF},
    "a huge session": {"session_id": "s" * 100_000},
    "a session that is no text": {"session_id": {"a": [1]}},
    "a surrogate in the text": {"messages": [user(_HALF)], "answer": assistant(_HALF)},
    "a surrogate in a call": {"answer": _calling(json.dumps({"a": _HALF}), _HALF, _HALF)},
    "a surrogate in a result": {
        "messages": [{"role": "tool", "tool_call_id": _HALF, "content": "a"}]
    },
    "a surrogate as the role": {"messages": [{"role": _HALF, "content": "a"}]},
    "an empty prompt": {"messages": [user("")]},
    "a blank completion": {"request": {"prompt": " "}},
    "only a system message": {"messages": [{"role": "system", "content": "a"}]},
    "only an answer": {"messages": [assistant("a")]},
    "an empty answer": {"answer": assistant(None)},
    "no time": {"time": float("nan")},
}
ODD_CALLS = {name: log_line(n, **it) for n, (name, it) in enumerate(_ODDITIES.items(), 1000)}
