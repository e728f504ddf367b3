"""Failed calls, streams, repeats and stray files, as real logs have them."""

import gzip
import json

import pytest

from hvd_train.common.workload import Workload
from hvd_train.workloads.conversation import Call, user_message
from hvd_train.workloads.reading import read_workload
from runs import write_jsonl

START = 1_750_000_000
REQUEST = {"messages": [user_message("Hi")]}
ERROR = {"error": {"message": "Slow down"}}


def said(text):
    return {"role": "assistant", "content": text}


def history(turns):
    pairs = ([user_message(f"Step {n}"), said(f"Done {n}")] for n in range(turns))
    return [message for pair in pairs for message in pair]


def completion(text, **choice):
    return {"model": "m", "choices": [{"message": said(text), **choice}]}


def call(text):
    return {"request": {"messages": [user_message(text)]}, "response": completion(text)}


def events(chunks, comment=""):
    return comment + "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


def delta(reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": reason}]}


@pytest.fixture
def read(tmp_path):
    def read(rows, **keys):
        write_jsonl(tmp_path / "log.jsonl", rows)
        return list(read_workload(Workload(path=".", **keys), tmp_path, is_logged=True))

    return read


def answers(items):
    return sorted(it.answer["content"] for it in items if isinstance(it, Call) and it.answer)


@pytest.mark.parametrize(
    "failure",
    [
        {"response": json.dumps(ERROR)},
        {"response": "Bad gateway", "status": 502},
        {"response": {"status_code": 529, "body": "Overloaded"}},
        {"response": "Timed out", "error": "timeout"},
        {"response": json.dumps(completion("Hello " * 30))[:100]},
        {"response": None, **ERROR},
    ],
)
@pytest.mark.parametrize("is_flat", [False, True])
def test_a_failed_call_adds_no_answer(read, failure, is_flat):
    request = {"messages": history(3)[:-1]}
    failed = (request if is_flat else {"request": request}) | failure
    items = read([failed, call("Fine") | {"error": False, "status": 200}])
    assert answers(items) == ["Fine"] and all(type(it).__name__ != "Conversation" for it in items)


def test_a_failed_call_is_no_part_of_a_servers_history(read):
    exchanges = ("One", completion("1")), ("Two", ERROR), ("Two", completion("2"))
    rows = [
        {"request": {"conversation": "c", "input": text}, "response": reply, "time": START + n}
        for n, (text, reply) in enumerate(exchanges)
    ]
    [last] = [it for it in read(rows) if it.answer == said("2")]
    assert [message["content"] for message in last.messages] == ["One", "1", "Two", "2"]


GEMINI = [{"candidates": [{"content": {"parts": [{"text": text}]}}]} for text in ("Hel", "lo")]
OLLAMA = [{"model": "m", "message": said(text), "done": text == "lo"} for text in ("Hel", "lo")]
CITED = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo", "citations": [{}]}]


@pytest.mark.parametrize(
    "response",
    [
        events([delta(content="Hel"), delta("stop", content="lo"), {"choices": []}], ": wait\n\n"),
        events(GEMINI),
        GEMINI,
        "".join(json.dumps(chunk) + "\n" for chunk in OLLAMA),
        {"role": "assistant", "content": CITED},
        {"output": [{"type": "mcp_list_tools"}, said("Hello")]},
    ],
)
def test_an_answer_in_pieces_is_joined(read, response):
    [only] = read([{"request": REQUEST, "response": response}])
    assert only.answer == said("Hello")


def test_streamed_calls_with_one_index_stay_apart(read):
    calls = [{"index": 0, "id": name, "function": {"name": name}} for name in "ab"]
    [only] = read([{"request": REQUEST, "response": [delta(tool_calls=[it]) for it in calls]}])
    assert [each["function"]["name"] for each in only.answer["tool_calls"]] == ["a", "b"]


@pytest.mark.parametrize(
    "response",
    [
        completion("Hel", finish_reason="length"),
        events([delta(content="Hel")]),
        said("Hel") | {"stop_reason": "max_tokens"},
        {"status": "incomplete", "output": [said("Hel")]},
    ],
)
def test_an_answer_that_was_cut_short_is_marked(read, response):
    [only] = read([{"request": REQUEST, "response": response}])
    assert only.answer == said("Hel") | {"is_cut": True}


@pytest.mark.parametrize(
    "written",
    [{"model": "Civic", "body": "sedan"}, {"type": "bug", "content": "Crash"}, {"role": "chef"}],
)
def test_json_that_the_model_wrote_stays_as_it_is(read, written):
    text = json.dumps(written)
    observation = {"type": "GENERATION", "traceId": "t", "input": "Go", "output": text}
    rows = [{"prompt": "Hi", "response": text}, observation, observation | {"level": "ERROR"}]
    assert answers(read(rows)) == [text, text]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (lambda chat, at: {"messages": chat, "timestamp": at}, {}),
        (lambda chat, at: {"input": chat[:-1], "output": chat[-1]["content"]}, {}),
        (lambda chat, at: {"messages": chat, "job": 1, "at": at}, {"group": "job", "time": "at"}),
    ],
)
def test_a_chat_that_is_saved_as_it_grows_counts_each_call_once(read, row, keys):
    calls = read([row(history(turns), START + turns) for turns in range(1, 7)], **keys)
    assert answers(calls) == [f"Done {n}" for n in range(6)]
    assert len({each.group for each in calls}) == 1


def test_the_same_exchange_at_another_time_is_another_call(read):
    assert len(read([{"messages": history(1), "timestamp": START + n} for n in range(3)])) == 3


@pytest.mark.parametrize(("limit", "count"), [(None, 3), (2, 2), (100, 3)])
def test_flattened_prompts_are_joined_beside_a_system_prompt(read, limit, count):
    rows = [{"system": "Work.", "input": "Task." + "\nOn." * n, "output": "Yes"} for n in range(3)]
    calls = read(rows, limit=limit)
    assert (len(calls), len({each.group for each in calls})) == (count, 1)


def test_no_span_is_lost_to_another(read):
    def span(number, prompt):
        held = {"gen_ai.request.model": "m", "gen_ai.response.id": "reused"}
        held |= {"gen_ai.prompt": prompt, "gen_ai.completion": str(number)}
        ids = {"traceId": f"t{number}", "spanId": f"s{number}"}
        return ids | {"startTimeUnixNano": START * 10**9, "attributes": held}

    spans = [span(*each) for each in enumerate(["A", " ", None, "B"])]
    items = read([{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
    assert (answers(items), len(items)) == (["0", "3"], 4)


def test_a_live_folder_gives_all_its_calls(read, tmp_path):
    write_jsonl(tmp_path / "log.jsonl.1", [call("Rotated")])
    (tmp_path / "log.jsonl.2.gz").write_bytes(gzip.compress(json.dumps(call("Packed")).encode()))
    write_jsonl(tmp_path / "proxy.log", [call("Proxy")])
    (tmp_path / "server.log").write_text("Started.\nListening.\n")
    (tmp_path / "half.json").write_text(json.dumps(call("Half"), indent=1)[:50])
    (tmp_path / "artifacts/run/.hvd").mkdir(parents=True)
    write_jsonl(tmp_path / "artifacts/run/own.jsonl", [call("Ours")])
    bad, *calls = read([call("Today")])
    assert "half.json" in bad.reason
    assert answers(calls) == ["Packed", "Proxy", "Rotated", "Today"]
