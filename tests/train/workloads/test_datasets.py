import json
from itertools import count
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from dataset_rows import ROW_MAKERS, write_rows
from hvd.base.errors import HVDError
from hvd_train.common.workload import Workload
from hvd_train.workloads.conversation import BadRow
from hvd_train.workloads.datasets.paper import PAPER_DATASETS
from hvd_train.workloads.reading import check_reachable, read_workload, workload_files

# What row 0's prompt must hold outside its context, and the context that may be cut.
EXPECTED = {
    "delegate52": ("sorted.txt", "```list.txt\npears 0\napples\n```"),
    "fineedit": ("Make it a shed.", "The barn has 0 doors."),
    "repobench": ("# main.py\nfrom util import size\n\ndef area():", "# util.py\nsize = 0"),
    "swe_bench": ("farm/tool0", "Counting stops at 0."),
    "magicoder": ("Print 0 stars in C.", None),
    "mbpp": ("assert add(0) == 0", None),
    "bfcl": ("Halve 0.", None),
    "spider": ("How many hens are there?", "CREATE TABLE hens0 (age NUMBER);"),
    "hotpotqa": ("Where is mill 0?", "Mill: Mill 0 is old. It is in Elm."),
    "musique": ("Who built bridge 0?", "Bridge: Ada built bridge 0."),
    "2wikimultihopqa": ("How tall is tower 0?", "Tower: Tower 0 is red. It is 9 m tall."),
    "infinitebench": ("Who slept?\nA. The fox\nB. The hen", "Chapter 0. The fox slept."),
    "cnn_dailymail": ("Summarise", "Road 0 reopened today."),
    "govreport": ("Summarise", "Agency 0 met its budget."),
    "alpaca": ("Spell the number.\n\n0", None),
    "mt_bench": ("Name 0 rivers.", None),
}


def read(root, **keys):
    return list(read_workload(Workload(**keys), root))


def read_json(root, name, rows, **keys):
    (root / "rows.json").write_text(json.dumps(rows, indent=1))
    return read(root, dataset=name, path="rows.json", **keys)


@pytest.mark.parametrize("name", PAPER_DATASETS)
def test_prompt_holds_the_question_and_never_the_answer(name, tmp_path):
    [conversation] = read(tmp_path, dataset=name, path=write_rows(name, tmp_path, 1))
    [message] = conversation.messages
    question, context = EXPECTED[name]
    assert message["role"] == "user"
    assert conversation.context == context
    assert (context or "") in message["content"]
    assert question in message["content"].replace(context or "\0", "")
    assert "SECRET" not in message["content"]


@pytest.mark.parametrize("name", PAPER_DATASETS)
def test_rows_give_distinct_prompts_and_groups(name, tmp_path):
    items = read(tmp_path, dataset=name, path=write_rows(name, tmp_path, 12))
    grouped = name in ("delegate52", "fineedit", "repobench", "spider", "infinitebench")
    assert len({item.messages[0]["content"] for item in items}) == 12
    assert len({item.group for item in items} - {None}) == (12 if grouped else 0)


def test_questions_on_one_document_share_a_group(tmp_path):
    rows = [{"context": text, "input": "Who?"} for text in ("One book.", "Two.", "One book.")]
    first, second, third = read_json(tmp_path, "infinitebench", rows)
    assert first.group == third.group != second.group


def test_bfcl_layouts_agree_and_use_json_schema_types(tmp_path):
    newer = ROW_MAKERS["bfcl"](3)
    turns, functions = json.loads(newer["turns"]), json.loads(newer["functions"])
    older = {"chat_completion_input": json.dumps(turns[0]), "function": newer["functions"]}
    makers = {"id": "parallel_multiple_3", "question": turns, "function": functions}
    left_out = makers | {"id": "irrelevance_3"}
    parameters = {"type": "object", "properties": {"type": {"type": "number"}}}
    tools = [{"type": "function", "function": {"name": "math.halve", "parameters": parameters}}]
    items = read_json(tmp_path, "bfcl", [newer, older, makers, left_out])
    assert [(item.messages, item.tools) for item in items] == [(turns[0], tools)] * 3


def test_spider_takes_schemas_from_the_tables_file_beside_it(tmp_path):
    tables = {
        "db_id": "farm",
        "table_names_original": ["hens", "pens"],
        "column_names_original": [[-1, "*"], [0, "age"], [1, "name"]],
        "column_types": ["text", "number", "text"],
    }
    (tmp_path / "tables.json").write_text(json.dumps([tables]))
    [item] = read_json(tmp_path, "spider", [{"db_id": "farm", "question": "How old?"}])
    assert item.context == "CREATE TABLE hens (age NUMBER);\nCREATE TABLE pens (name TEXT);"
    files = workload_files(Workload(dataset="spider", path="rows.json"), tmp_path)
    assert [file.name for file in files] == ["rows.json", "tables.json"]


def test_other_layouts_of_the_same_rows(tmp_path):
    hotpot = {"question": "Where?", "context": [["Mill", ["It is old.", " It is in Elm."]]]}
    assert read_json(tmp_path, "hotpotqa", [hotpot])[0].context == "Mill: It is old. It is in Elm."
    eagle = {"turns": ["Summarize: Rain fell."]}
    assert read_json(tmp_path, "cnn_dailymail", [eagle])[0].context == "Rain fell."
    wrapped = {"data": [ROW_MAKERS["fineedit"](n) for n in range(3)]}
    assert read_json(tmp_path, "fineedit", wrapped)[2].context == "The barn has 2 doors."


def test_a_limit_samples_a_dataset_that_is_stored_by_topic(tmp_path):
    rows = [ROW_MAKERS["spider"](n // 10) | {"question": f"Is it {n}?"} for n in range(100)]
    items = read_json(tmp_path, "spider", rows, limit=10)
    backwards = read_json(tmp_path, "spider", rows[::-1], limit=10)
    assert len({item.group for item in items}) >= 5
    assert [item.messages for item in items] == [item.messages for item in backwards]


def test_a_damaged_row_is_named_and_another_layout_is_refused(tmp_path):
    rows = [{"question": "Who?", "paragraphs": [7]}, ROW_MAKERS["musique"](0)]
    bad, good = read_json(tmp_path, "musique", rows)
    assert isinstance(bad, BadRow) and bad.source.endswith("rows.json:2")
    assert good.context == "Bridge: Ada built bridge 0."
    with pytest.raises(HVDError, match=r"no column report \(found: question, paragraphs\)"):
        read_json(tmp_path, "govreport", rows)


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub: set `files` and `rows`, then inspect `calls`."""
    hub = SimpleNamespace(files=[], rows=lambda **_: [], calls=[])

    def dataset_info(repository, **_):
        if repository == "nobody/nothing":
            raise OSError("404 Not Found.\nDetails follow")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in hub.files])

    def load_dataset(*names, **options):
        hub.calls.append((names, options))
        return hub.rows(**options)

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return hub


def test_the_hub_is_streamed_only_as_far_as_the_limit(hub, tmp_path):
    hub.rows = lambda **_: map(ROW_MAKERS["cnn_dailymail"], count())
    items = read(tmp_path, dataset="cnn_dailymail", limit=2)
    assert [item.source for item in items] == [f"abisee/cnn_dailymail row {n}" for n in (1, 2)]
    assert hub.calls == [(("abisee/cnn_dailymail", "3.0.0"), {"split": "test", "streaming": True})]
    assert datasets.config.HF_UPDATE_DOWNLOAD_COUNTS is False
    assert workload_files(Workload(dataset="cnn_dailymail"), tmp_path) == []


def test_any_hub_dataset_with_a_format(hub, tmp_path):
    hub.rows = lambda **_: [{"de": "Hund", "en": "dog"}]
    [item] = read(tmp_path, dataset="me/words", subset="de", split="dev", format="Translate {de}")
    assert item.messages == [{"role": "user", "content": "Translate Hund"}]
    assert hub.calls == [(("me/words", "de"), {"split": "dev", "streaming": True})]


def test_datasets_that_load_file_by_file(hub, tmp_path):
    hub.files = ["README.md", "code.json", "wiki.json"]
    edit = ROW_MAKERS["fineedit"]
    hub.rows = lambda data_files, **_: (
        [{"data": [edit(1), edit(3)]}] if data_files.endswith("/code.json") else [edit(2)]
    )
    items = read(tmp_path, dataset="fineedit")
    assert [item.context for item in items] == [f"The barn has {n} doors." for n in (1, 2, 3)]
    with pytest.raises(HVDError, match=r"no file dev.parquet \(found: README.md, code"):
        read(tmp_path, dataset="2wikimultihopqa")


def test_an_unreachable_dataset_is_one_line(hub, tmp_path):
    with pytest.raises(HVDError, match=r"nobody/nothing from the hub \(404 Not Found\); check"):
        check_reachable(Workload(dataset="nobody/nothing"), tmp_path)
