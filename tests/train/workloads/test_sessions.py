import random
from collections import Counter

import pytest

from hvd_train.common.workload import Workload
from hvd_train.workloads.reading import read_workload
from runs import write_jsonl

RULES = "Follow these long instructions.\n" * 5


def flat_rows():
    """Task 1's first prompt is a prefix of task 10's."""
    for task in range(1, 12):
        for step in range(3):
            prompt = f"{RULES}Task {task}" + "\nIt failed." * step
            labels = {"session_id": f"s{task}", "timestamp": 1_750_000_000 + 9 * task + step}
            yield {"input": prompt, "output": f"Try {step}."} | labels


def chat_rows():
    for row in flat_rows():
        task, *failures = row.pop("input").removeprefix(RULES).split("\n")
        messages = [{"role": "system", "content": RULES}, {"role": "user", "content": task}]
        for step, failure in enumerate(failures):
            messages.append({"role": "assistant", "content": f"Try {step}."})
            messages.append({"role": "user", "content": failure})
        yield row | {"messages": messages}


@pytest.fixture
def read(tmp_path):
    def read(rows, without=(), **keys):
        rows = [{key: row[key] for key in row if key not in without} for row in rows]
        write_jsonl(tmp_path / "log.jsonl", rows)
        calls = read_workload(Workload(path="log.jsonl", **keys), tmp_path, is_logged=True)
        return [(call.group, call.continues, call.messages) for call in calls]

    return read


@pytest.mark.parametrize("log", [flat_rows, chat_rows])
def test_sessions_need_neither_ids_nor_order(read, log):
    rows = list(log())
    named = read(rows)
    assert list(Counter(group for group, _, _ in named).values()) == [3] * 11
    assert [continues for _, continues, _ in named] == [False, True, True] * 11
    random.Random(0).shuffle(rows)
    assert read(rows) == read(rows, without=["session_id"]) == named
    assert sorted(read(rows, without=["session_id", "timestamp"]), key=str) == sorted(
        named, key=str
    )


@pytest.mark.parametrize("without", [[], ["session_id"]])
def test_sessions_that_open_alike_stay_apart(read, without):
    rows = list(chat_rows())[:3]
    again = [row | {"session_id": "b", "timestamp": row["timestamp"] + 99} for row in rows]
    groups = [group for group, _, _ in read(rows + again, without)]
    assert groups == [groups[0]] * 3 + [groups[0] + "~2"] * 3


def test_an_id_joins_calls_that_share_nothing(read):
    rows = [row | {"session_id": "one"} for row in flat_rows()]
    assert len({group for group, _, _ in read(rows)}) == 1


def test_a_limit_counts_sessions(read):
    assert read(chat_rows(), limit=2) == read(chat_rows())[:6]
