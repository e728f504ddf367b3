import json

import pytest

from hvd.base.errors import HVDError
from hvd_train.common.workload import Workload
from hvd_train.workloads.reading import read_workload, workload_files

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


@pytest.fixture
def read(tmp_path):
    def read(*rows, **keys):
        (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list(read_workload(Workload(**{"path": "log.jsonl"} | keys), tmp_path))

    return read


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"Question": "Hi"}, [USER]),
        ({"prompt": "Hi", "question": None, "turns": 3}, [USER]),
        ({"turns": ["Hi", "And then?"]}, [USER]),
        (
            {"System Prompt": "Be brief.", "prompt": "Hi", "completion": "Hello"},
            [SYSTEM, USER, REPLY],
        ),
        ({"prompt": [USER], "completion": [REPLY]}, [USER, REPLY]),
        ({"instruction": "Hi", "input": "", "output": "Hello", "text": "all"}, [USER, REPLY]),
        ({"instruction": "Hi", "input": "you"}, [USER | {"content": "Hi\n\nyou"}]),
        ({"instruction": "Hi", "history": [["Hi", "Hello"]]}, [USER, REPLY, USER]),
        ({"prompt": "Hi", "messages": [USER, REPLY], "response": "Hello"}, [USER, REPLY]),
        ({"traj": json.dumps([USER, REPLY])}, [USER, REPLY]),
        ({"messages": repr([USER, REPLY])}, [USER, REPLY]),
        ([USER, REPLY], [USER, REPLY]),
        ({"messages": [SYSTEM | {"role": "developer"}, USER]}, [SYSTEM, USER]),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            [USER, REPLY],
        ),
        ({"custom_id": "1", "body": {"model": "m", "messages": [USER]}}, [USER]),
        ({"body": {"instructions": "Be brief.", "input": "Hi"}}, [SYSTEM, USER]),
        (
            {"request": {"messages": [USER]}, "response": {"choices": [{"message": REPLY}]}},
            [USER, REPLY],
        ),
        ({"request": {"messages": [USER]}, "response": {"error": "busy"}}, [USER]),
        ({"prompt": json.dumps([USER])}, [USER | {"content": json.dumps([USER])}]),
    ],
)
def test_layouts(read, row, messages):
    [item] = read(row)
    assert item.messages == messages


def test_an_agent_log_keeps_its_calls_results_and_reasoning(read):
    parts = [{"type": "text", "text": "Add"}, {"type": "text", "text": "one"}]
    call = {"role": "assistant", "tool_calls": [CALL | {"id": "c1"}], "reasoning_content": "Easy."}
    result = {"role": "tool", "tool_call_id": "c1", "name": "add", "content": "2"}
    [item] = read({"messages": [USER | {"content": parts}, call | {"content": None}, result]})
    assert item.messages == [USER | {"content": "Add\none"}, call | {"content": ""}, result]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]},
        {"role": "assistant", "content": None, "function_call": CALL["function"]},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
    ],
)
def test_other_forms_of_a_tool_call(read, turn):
    [item] = read({"messages": [USER, turn]})
    assert item.messages[1] == {"role": "assistant", "content": "", "tool_calls": [CALL]}


@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL]), [FUNCTION], FUNCTION])
def test_tools_in_any_form(read, tools):
    assert read({"prompt": "Hi", "tools": tools})[0].tools == [TOOL]
    assert read({"body": {"messages": [USER], "functions": tools}})[0].tools == [TOOL]
    assert read({"prompt": "Hi", "api": tools}, tools="api")[0].tools == [TOOL]


@pytest.mark.parametrize("keys", [{"tools": "tools.json"}, {"path": "."}])
def test_a_file_of_tools_serves_rows_that_have_none(read, tmp_path, keys):
    (tmp_path / "tools.json").write_text(json.dumps([TOOL]))
    plain, own = read({"prompt": "Hi"}, {"prompt": "Hi", "tools": [{"name": "sub"}]}, **keys)
    assert plain.tools == [TOOL]
    assert own.tools == [{"type": "function", "function": {"name": "sub"}}]
    files = workload_files(Workload(**{"path": "log.jsonl"} | keys), tmp_path)
    assert [file.name for file in files] == ["log.jsonl", "tools.json"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [USER | {"content": [{"type": "smell"}]}]}, "type 'smell'"),
        ({"messages": [USER, {"role": "judge"}]}, "message 2: unknown role 'judge'"),
        ({"messages": [REPLY]}, "the prompt is empty"),
        ({"messages": "[{"}, "messages is not valid JSON"),
        ({"prompt": "Hi", "tools": [{"type": "function"}]}, "a tool has no function name"),
        ({"prompt": "\ud83d"}, "not valid Unicode"),
    ],
)
def test_a_bad_row_leaves_the_next_one_readable(read, row, reason):
    bad, good = read(row, {"prompt": "Hi"})
    assert bad.source.endswith("log.jsonl:1") and reason in bad.reason
    assert good.messages == [USER]


def test_column_and_format_settle_an_ambiguous_row(read):
    row = {"question": "Why {x}?", "context": "Rain.", "Max Words": 5}
    with pytest.raises(HVDError, match="question, context could each hold the prompt"):
        read(row)
    assert read(row, column="question")[0].messages[0]["content"] == "Why {x}?"
    [item] = read(row, format="{context} {{{question}}} {max_words}")
    assert item.messages[0]["content"] == "Rain. {Why {x}?} 5"


def test_a_file_of_single_messages_is_not_taken_for_prompts(read):
    with pytest.raises(HVDError, match="the row is a single message"):
        read(USER, REPLY)


@pytest.mark.parametrize("key", ["column", "format", "tools", "group", "time"])
def test_an_unknown_column_names_the_known_ones(read, key):
    with pytest.raises(HVDError, match=rf"no column x \(found: prompt, id\); .* workload's {key}"):
        read({"prompt": "Hi", "id": 1}, **{key: "{x}" if key == "format" else "x"})


def test_groups(read):
    items = read(*({"prompt": "Hi", "task": task} for task in (0, 0.0, " 0", None)), group="task")
    assert [item.group for item in items] == ["0", "0", "0", None]


@pytest.mark.parametrize(
    "time",
    [
        1735689600,
        "1735689600.0",
        1735689600000,
        "2025-01-01",
        "20250101",
        "2025/01/01 00:00:00",
        "2025-01-01T00:00:00Z",
        "2025-01-01T02:00:00+02:00",
    ],
)
def test_times(read, time):
    assert read({"prompt": "Hi", "at": time}, time="at")[0].time == 1735689600


@pytest.mark.parametrize("time", ["01/02/2025", 45658.5, None])
def test_a_doubtful_time_is_not_guessed(read, time):
    assert "not epoch seconds" in read({"prompt": "Hi", "at": time}, time="at")[0].reason
