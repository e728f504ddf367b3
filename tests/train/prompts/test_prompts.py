import polars as pl
import pytest

from hvd_train.common.corpus import read_requests, whole_prompts
from runs import error_of, fresh_stages, hvd_train, sentences, table, write_config, write_jsonl
from tiny import CHATML, save_tiny, tiny_tokenizer


@pytest.fixture
def prepare(tmp_path, model_folder):
    def run(rows, *arguments, succeeds=True):
        config = write_config(tmp_path, model_folder, write_jsonl(tmp_path / "in.jsonl", rows))
        return hvd_train(
            config, tmp_path / "out", "--stage", "prompts", *arguments, succeeds=succeeds
        )

    return run


def texts(output):
    requests, tokenizer = read_requests(output), tiny_tokenizer()
    prompts = zip(requests, whole_prompts(requests), strict=True)
    return [(request, tokenizer.decode(prompt)) for request, prompt in prompts]


def chat(*contents):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": c} for n, c in enumerate(contents)]}


def test_adding_and_reordering_rows_moves_nothing(prepare, tmp_path):
    rows = [{"prompt": text} for text in sentences(300)]
    prepare(rows[:100])
    before = table(tmp_path / "out", "prompts")
    prepare(rows[::-1])
    after = table(tmp_path / "out", "prompts")
    assert after.filter(pl.col("id").is_in(before["id"].to_list())).equals(before)
    assert (after["split"] == "test").mean() == pytest.approx(0.15, abs=0.06)
    prepare(rows, "prompts.seed=1")
    assert not table(tmp_path / "out", "prompts")["split"].equals(after["split"])


def test_duplicates_and_turns_stay_on_one_side(prepare, tmp_path):
    rows = []
    for text in sentences(60):
        rows += [chat(text), chat(text), chat(text.upper() + " "), chat(text, "Yes.", "Why?")]
    prepare(rows)
    sides = {}
    for request, text in texts(tmp_path / "out"):
        sides.setdefault(text.split()[1], set()).add(request.split)
    assert len(sides) == 60
    assert all(len(splits) == 1 for splits in sides.values())
    assert table(tmp_path / "out", "prompts")["id"].n_unique() == 300


def test_a_duplicate_joins_two_named_groups(prepare, tmp_path):
    rows = [{"prompt": text, "task": n} for n, text in enumerate(sentences(120))]
    rows += [{"prompt": rows[n]["prompt"], "task": n + 60} for n in range(60)]
    prepare(rows, "prompts.workloads.words.group=task")
    sides = {int(text.split()[1]): request.split for request, text in texts(tmp_path / "out")}
    assert [sides[n] for n in range(60)] == [sides[n + 60] for n in range(60)]


def test_each_assistant_turn_is_a_request_and_the_prefix_is_stored_once(prepare, tmp_path):
    prepare([chat(text, "One.", "Go on.", "Two.") for text in sentences(40)])
    (first, first_text), (second, second_text), *_ = texts(tmp_path / "out")
    assert second_text == first_text + "One.<end>\n<start>user\nGo on.<end>\n<start>assistant\n"
    assert (second.turn, second.shared_prefix) == (1, len(first.prompt_ids))


def test_a_split_by_time_tests_on_the_latest(prepare, tmp_path):
    rows = [{"prompt": text, "at": 1_700_000_000 - n} for n, text in enumerate(sentences(20))]
    prepare(rows, "prompts.split_by=time", "prompts.workloads.words.time=at")
    splits = [request.split for request in read_requests(tmp_path / "out")]
    assert splits == ["test"] * 3 + ["validation"] * 3 + ["train"] * 14
    assert "needs a time" in error_of(prepare(rows, "prompts.split_by=time", succeeds=False))


def test_per_workload_caps_each_split(prepare, tmp_path):
    caps = "prompts.per_workload={train: 9, validation: 2, test: 4}"
    prepare([{"prompt": text} for text in sentences(200)], caps)
    counts = dict(table(tmp_path / "out", "prompts")["split"].value_counts().rows())
    assert counts == {"train": 9, "validation": 2, "test": 4}


def test_bad_rows_are_named_and_counted_or_fatal(prepare, tmp_path):
    model = save_tiny(tmp_path / "fussy")
    refusal = "{% if 'taboo' in messages[0].content %}{{ raise_exception('no taboo') }}{% endif %}"
    tiny_tokenizer(refusal + CHATML).save_pretrained(model)
    rows = [{"prompt": text} for text in ["taboo", "", "x" * 5000, *sentences(40)]]
    notes = prepare(rows, f"target.model={model}").stderr
    for expected in (
        "in.jsonl:1",
        "no taboo",
        "in.jsonl:2",
        "in.jsonl:3",
        "too long",
        "3 bad rows",
    ):
        assert expected in notes
    assert len(table(tmp_path / "out", "prompts")) == 40
    assert "in.jsonl:2" in error_of(prepare(rows, "prompts.strict=true", succeeds=False))


def test_a_long_context_loses_its_middle_only(prepare, tmp_path):
    rows = [{"article": f"{n} opens " + "filler " * 300 + "closes."} for n in range(40)]
    prepare(rows, "prompts.workloads.words.dataset=cnn_dailymail", "prompts.max_tokens=300")
    for request, text in texts(tmp_path / "out"):
        assert 270 < len(request.prompt_ids) <= 300
        assert all(part in text for part in ("<start>user", "opens", "[...]", "closes."))
        assert text.endswith("<start>assistant\n")


def test_a_new_chat_template_or_prompt_file_is_stale(tmp_path):
    model = save_tiny(tmp_path / "model")
    config, output = write_config(tmp_path, model), tmp_path / "out"
    hvd_train(config, output, "--stage", "prompts")
    tiny_tokenizer("New: " + CHATML).save_pretrained(model)
    assert fresh_stages(hvd_train(config, output)) == []
    assert texts(output)[0][1].startswith("New: ")
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in sentences(63)])
    result = hvd_train(config, output)
    assert fresh_stages(result) == []
    assert "traces: 3 new, 60 reused" in result.stderr
