import ast
from pathlib import Path

import pytest
from pydantic import ValidationError

from hvd_train.common.workload import Workload
from hvd_train.workloads.reading import read_workload, workload_files


def read(**keys):
    return list(read_workload(Workload(**keys), Path()))


def text(item):
    return item.messages[0]["content"]


@pytest.mark.parametrize("name", ["tools", "sql", "chat"])
def test_written_prompts_are_distinct_and_a_limit_takes_a_prefix(name):
    items = read(builtin=name)
    assert len({text(item) for item in items}) == len(items) == 64
    assert read(builtin=name, limit=5) == items[:5]
    assert {len(item.tools or []) for item in items} == ({1, 2} if name == "tools" else {0})
    [file] = workload_files(Workload(builtin=name), Path())
    assert file.name == f"{name}.yaml" and file.is_file()


def test_edit_tasks_are_many_varied_and_grouped_by_function():
    items = read(builtin="edit", limit=5000)
    assert len({text(item) for item in items}) == 5000
    assert read(builtin="edit", limit=50) == items[:50]
    assert len({item.group for item in items[:50]}) == 50
    assert len({text(item).split()[0] for item in items[:50]}) >= 5

    code_of = {}
    for item in items:
        code = text(item).split("```python\n", 1)[1].removesuffix("\n```")
        assert code_of.setdefault(item.group, code) == code
    for code in list(code_of.values())[:200]:
        assert [type(node) for node in ast.parse(code).body] == [ast.FunctionDef]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({}, "no source"),
        ({"builtin": "sql", "path": "a.csv"}, "path does not go with builtin"),
        ({"dataset": "mbp"}, "unknown dataset 'mbp'.*mbpp"),
        ({"dataset": "mbpp", "column": "text"}, "column does not go with dataset: mbpp"),
        ({"dataset": "me/mine", "path": "a.csv"}, "path does not go with a hub id"),
        ({"path": "a.csv", "split": "test"}, "split does not go with path"),
        ({"path": "a.csv", "column": "a", "format": "{a}"}, "column does not go with format"),
        ({"path": "a.csv", "format": "{a.__class__}"}, "not a plain name"),
        ({"path": "a.csv", "format": "{a[0]}"}, "not a plain name"),
        ({"path": "a.csv", "format": "{a:>9}"}, "not a plain name"),
        ({"path": "a.csv", "format": "{a"}, "unmatched brace"),
        ({"path": "a.csv", "format": "text"}, "names no column"),
        ({"path": "a.csv", "limit": 0}, "greater than 0"),
        ({"path": "a.csv", "colum": "a"}, "Extra inputs"),
    ],
)
def test_a_contradictory_workload_is_refused(keys, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Workload(**keys)
