"""One session of two calls, as each format records it: a tool is called, and its result is told."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from hvd.base.errors import HVDError
from hvd_train.common.workload import Workload
from hvd_train.workloads.conversation import BadRow
from hvd_train.workloads.reading import read_workload
from runs import write_jsonl

START = 1_750_000_000
ARGUMENTS = {"a": 1}
SCHEMA = {"type": "object"}
FUNCTION = {"name": "add", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
INVOKED = {"name": "add", "arguments": json.dumps(ARGUMENTS)}
USER = {"role": "user", "content": "Add one."}
ASKS = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": INVOKED}]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "2"}
TELLS = {"role": "assistant", "content": "It is 2."}
EXCHANGES = [([USER], ASKS), ([USER, ASKS, RESULT], TELLS)]

THINKS = {"type": "thinking", "thinking": "Easy."}
USES = {"type": "tool_use", "id": "c1", "name": "add", "input": ARGUMENTS}
RETURNS = {
    "role": "user",
    "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "2"}],
}
TEXT = {"type": "text", "text": "It is 2."}

REASONING_ITEM = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Easy."}]}
CALL_ITEM = {"type": "function_call", "call_id": "c1", **INVOKED}
RESULT_ITEM = {"type": "function_call_output", "call_id": "c1", "output": "2"}
TEXT_ITEM = {"type": "message", "role": "assistant", "content": [TEXT | {"type": "output_text"}]}


def iso(seconds):
    return datetime.fromtimestamp(START + seconds, UTC).isoformat()


def completion(n, answer):
    return {"id": f"r{n}", "model": "m", "created": START + n, "choices": [{"message": answer}]}


def openai_chat():
    for n, (messages, answer) in enumerate(EXCHANGES):
        yield {
            "request": {"messages": messages, "tools": [TOOL]},
            "response": completion(n, answer),
        }


def openai_stream():
    call = {"index": 0, "id": "c1", "function": {"name": "add", "arguments": '{"a"'}}
    rest = {"index": 0, "function": {"arguments": ": 1}"}}
    streams = (
        [{"tool_calls": [call]}, {"tool_calls": [rest]}],
        [{"content": "It is"}, {"content": " 2."}],
    )
    for n, (row, deltas) in enumerate(zip(openai_chat(), streams, strict=True)):
        chunks = ({"created": START + n, "choices": [{"delta": delta}]} for delta in deltas)
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        yield row | {"response": events + "data: [DONE]\n"}


def openai_responses():
    requests = {"input": "Add one."}, {"input": [RESULT_ITEM], "previous_response_id": "r0"}
    for n, output in enumerate([[REASONING_ITEM, CALL_ITEM], [TEXT_ITEM]]):
        response = {"id": f"r{n}", "created_at": START + n, "output": output, "tool_calls": None}
        tools = [{"type": "function", **FUNCTION}]
        yield {"request": requests[n] | {"tools": tools}, "response": response}


def anthropic_messages():
    history = [USER, {"role": "assistant", "content": [THINKS, USES]}, RETURNS]
    for messages, content in [([USER], [THINKS, USES]), (history, [TEXT])]:
        yield {
            "request": {"messages": messages, "tools": [{"name": "add", "input_schema": SCHEMA}]},
            "response": {"type": "message", "role": "assistant", "content": content},
        }


def litellm():
    for n, (messages, answer) in enumerate(EXCHANGES):
        yield {
            "call_type": "acompletion",
            "trace_id": f"made-up-{n}",
            "startTime": START + n,
            "messages": messages,
            "model_parameters": {"tools": [TOOL]},
            "response": completion(n, answer),
        }


def openhands():
    for n, (messages, answer) in enumerate(EXCHANGES):
        call = {"messages": messages, "response": completion(n, answer), "timestamp": START + n}
        yield call | {"kwargs": {"tools": [TOOL]}}


def claude_code():
    def line(uuid, parent, seconds, **fields):
        return {
            "uuid": uuid,
            "parentUuid": parent,
            "sessionId": "s",
            "timestamp": iso(seconds),
        } | fields

    def answer(identity, block, model="m"):
        message = {"id": identity, "model": model, "role": "assistant", "content": [block]}
        return {"type": "assistant", "message": message}

    yield {"type": "queue-operation", "sessionId": "s", "content": "Add one."}
    yield line("1", None, 0, type="user", message=USER)
    yield line("2", "1", 0, **answer("m1", THINKS))
    yield line("3", "2", 0, **answer("m1", USES))
    yield line("4", "3", 0, type="progress")
    yield line("5", "4", 0, type="user", message=RETURNS, toolUseResult="2")
    yield line("6", "5", 1, **answer("m2", TEXT))
    yield line("7", "6", 2, **answer("m3", TEXT, model="<synthetic>"))


def codex():
    yield {"timestamp": iso(0), "type": "session_meta", "payload": {"id": "s"}}
    items = [USER | {"type": "message"}, {"type": "ghost_snapshot"}, REASONING_ITEM, CALL_ITEM]
    for n, item in enumerate([*items, RESULT_ITEM, TEXT_ITEM]):
        yield {"timestamp": iso(n // 5), "type": "response_item", "payload": item}
        yield {"timestamp": iso(n // 5), "type": "event_msg", "payload": {"message": "Again."}}


def gemini_cli():
    result = [{"functionResponse": {"id": "c1", "name": "add", "response": "2"}}]
    call = {"id": "c1", "name": "add", "args": ARGUMENTS, "result": result}
    messages = [
        {"type": "user", "content": "Add one."},
        {"type": "gemini", "timestamp": iso(0), "content": "", "toolCalls": [call]},
        {"type": "info", "content": "An update is out."},
        {"type": "gemini", "timestamp": iso(1), "content": "It is 2."},
    ]
    yield {"sessionId": "s", "projectHash": "0", "messages": messages}


def swe_agent():
    shown = [USER | {"is_demo": True}, TELLS | {"is_demo": True}]
    yield {"history": [*shown, USER, ASKS, RESULT, TELLS], "trajectory": []}


def mini_swe_agent():
    messages = [USER, ASKS, RESULT, TELLS, {"role": "exit", "content": ""}]
    yield {"trajectory_format": "mini-swe-agent-1", "messages": messages}


def langfuse():
    observations = [{"id": "span", "type": "SPAN", "traceId": "t", "input": "Add one."}]
    for n, (messages, answer) in enumerate(EXCHANGES):
        prompt = json.dumps([*messages, {"role": "tool", "content": TOOL}])
        held = {"startTime": iso(n), "input": prompt, "output": json.dumps(answer)}
        observations.insert(0, {"id": f"o{n}", "type": "GENERATION", "traceId": "t"} | held)
    yield {"trace": {"id": "t"}, "observations": observations}


def span(n, attributes):
    typed = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    began = str((START + n) * 10**9)
    return {"traceId": "t", "spanId": f"s{n}", "startTimeUnixNano": began, "attributes": typed}


def otel_indexed():
    def flat(prefix, value):
        if not isinstance(value, dict | list):
            return {prefix: value}
        inner = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: v for key, item in inner for k, v in flat(f"{prefix}.{key}", item).items()}

    spans = [span(0, {"http.method": "POST"})]
    for n, (messages, answer) in enumerate(EXCHANGES):
        held = flat("gen_ai", {"prompt": messages, "completion": [answer], "response.id": f"r{n}"})
        held |= flat("llm.request.functions", [FUNCTION | {"parameters": json.dumps(SCHEMA)}])
        spans += [span(n, held)] * 2
    yield {"batches": [{"instrumentationLibrarySpans": [{"spans": spans}]}]}


def otel_parts():
    parts = [
        ("user", {"type": "text", "content": "Add one."}),
        ("assistant", {"type": "tool_call", "id": "c1", "name": "add", "arguments": ARGUMENTS}),
        ("tool", {"type": "tool_call_response", "id": "c1", "response": "2"}),
        ("assistant", {"type": "text", "content": "It is 2."}),
    ]
    messages = [{"role": role, "parts": [part]} for role, part in parts]
    for n, end in enumerate([1, 3]):
        held = {
            "gen_ai.input.messages": json.dumps(messages[:end]),
            "gen_ai.output.messages": json.dumps([messages[end]]),
            "gen_ai.tool.definitions": json.dumps([FUNCTION]),
        }
        yield {"resourceSpans": [{"scopeSpans": [{"spans": [span(n, held)]}]}]}


def chats_saved_after_each_answer():
    for n, (messages, answer) in enumerate(EXCHANGES):
        yield {"session_id": "s", "ts": START + n, "messages": [*messages, answer], "tools": [TOOL]}


WITHOUT_TOOLS = (claude_code, codex, gemini_cli, swe_agent, mini_swe_agent)
WITHOUT_TIMES = (anthropic_messages, swe_agent, mini_swe_agent)
WITH_REASONING = (openai_responses, anthropic_messages, claude_code, codex)
FORMATS = (
    *(openai_chat, openai_stream, openai_responses, anthropic_messages, litellm, openhands),
    *(*WITHOUT_TOOLS, langfuse, otel_indexed, otel_parts, chats_saved_after_each_answer),
)


@pytest.fixture
def read(tmp_path):
    def read(rows, **keys):
        write_jsonl(tmp_path / "log.jsonl", rows)
        return list(read_workload(Workload(path=".", **keys), tmp_path))

    return read


def gist(call):
    return call.messages, call.tools, call.group, call.time


@pytest.mark.parametrize("log", FORMATS)
def test_each_format_gives_the_same_two_calls(read, log):
    first, second = read(log())
    assert first.messages[-2] == USER
    assert first.answer["tool_calls"] == ASKS["tool_calls"] and not first.answer["content"]
    assert first.answer.get("reasoning_content") == ("Easy." if log in WITH_REASONING else None)
    *history, result, answer = second.messages
    assert (history, answer) == (first.messages, TELLS) and result.items() >= RESULT.items()
    assert first.tools == second.tools == (None if log in WITHOUT_TOOLS else [TOOL])
    assert (first.group, first.continues, second.continues) == (second.group, False, True)
    times = [None, None] if log in WITHOUT_TIMES else [START, START + 1]
    assert [first.time, second.time] == times


@pytest.mark.parametrize("log", FORMATS)
def test_a_packed_windows_copy_reads_the_same(read, tmp_path, log):
    clean, rows = read(log()), list(log())
    text = "\n".join(json.dumps(row, indent=2 if len(rows) == 1 else None) for row in rows)
    packed = gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "copy.json.gz").write_bytes(packed)
    copy = read_workload(Workload(path="copy.json.gz"), tmp_path)
    assert list(map(gist, copy)) == list(map(gist, clean))


@pytest.mark.parametrize("log", [openai_chat, claude_code, codex, langfuse, otel_parts])
def test_a_call_that_is_recorded_twice_counts_once(read, tmp_path, log):
    write_jsonl(tmp_path / "backup.jsonl", log())
    assert len(read(log())) == 2


def test_a_subagent_has_its_own_history_in_its_parents_session(read, tmp_path):
    _, asked, *_, told, _ = claude_code()
    side = {"isSidechain": True, "agentId": "a"}
    asked = asked | side | {"uuid": "a1", "message": USER | {"content": "Look."}}
    told |= side | {"uuid": "a2", "parentUuid": "a1", "message": told["message"] | {"id": "m9"}}
    write_jsonl(tmp_path / "agent-a.jsonl", [asked, told])
    main, _, subagent = read(claude_code())
    assert subagent.messages == [USER | {"content": "Look."}, TELLS]
    assert subagent.group == main.group and not subagent.continues


def test_codex_starts_again_from_a_summary(read):
    rows = list(codex())
    *_, last = read([*rows, {"type": "compacted", "payload": {"message": "So far."}}, rows[-2]])
    assert last.messages == [USER | {"content": "So far."}, TELLS]


def test_a_cut_line_and_an_agents_other_files_lose_no_call(read, tmp_path):
    (tmp_path / "a-b-c/tool-results").mkdir(parents=True)
    (tmp_path / "a-b-c/tool-results/long.txt").write_text("Not a prompt.")
    (tmp_path / "auth.json").write_text('{"theme": "dark"}')
    cut = write_jsonl(tmp_path / "cut.jsonl", claude_code())
    cut.write_text(cut.read_text()[:-30])
    *bad, first, second = read([])
    assert [row.source.rpartition("/")[2] for row in bad] == ["cut.jsonl:8", "auth.json:1"]
    assert first.messages[0] == USER and second.answer == TELLS


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"call_type": "aembedding"}, "not a chat call"),
        ({"cache_hit": True}, "from its cache"),
        ({"messages": [USER | {"content": "redacted-by-litellm"}]}, "has redacted"),
    ],
)
def test_what_the_model_did_not_answer_is_named(read, change, reason):
    [bad] = read([next(litellm()) | change])
    assert isinstance(bad, BadRow) and reason in bad.reason


def test_spans_without_content_say_what_to_turn_on(read):
    [bad] = read([span(0, {"gen_ai.request.model": "m"})])
    assert "turn on the capture" in bad.reason


def test_an_image_becomes_a_placeholder(read):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [USER | {"content": [{"type": "text", "text": "See:"}, image]}]
    [call] = read([{"request": {"messages": messages}, "response": completion(0, TELLS)}])
    assert (call.messages[0]["content"], call.images) == ("See:\n[image]", 1)


def test_an_unknown_format_is_described(read):
    with pytest.raises(HVDError, match=r"log.jsonl:1: .*found: event, payload.*log formats"):
        read([{"event": "llm", "payload": {"chat": [USER]}}])


def test_dotted_paths_read_any_other_layout(read):
    rows = [
        {
            "event": {"sent": {"chat": messages, "tools": [TOOL]}, "got": [{"reply": answer}]},
            "context": json.dumps({"ticket": 7, "at": iso(n)}),
        }
        for n, (messages, answer) in enumerate(EXCHANGES)
    ]
    paths = {"column": "event.sent.chat", "response": "event.got.0.reply"}
    calls = read(rows, **paths, group="context.ticket", time="context.at")
    assert list(map(gist, calls)) == list(map(gist, read(openai_chat())))
    with pytest.raises(HVDError, match=r"no column context.nope \(found: event, context"):
        read(rows, **paths, group="context.nope")


def test_tools_among_a_loggers_options_are_kept(read):
    [call] = read([{"messages": [USER], "response": "Yes.", "params": {"tools": [TOOL]}}])
    assert call.tools == [TOOL]


def test_a_null_in_a_gemini_session_is_neither_a_word_nor_an_id(read):
    (session,) = gemini_cli()
    session["messages"][-1]["thoughts"] = [{"subject": "Sum", "description": None}]
    for message in session["messages"]:
        message["id"] = None
    _, second = read([session])
    assert second.answer["reasoning_content"].strip() == "**Sum**"
