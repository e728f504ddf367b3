import polars as pl
import pyarrow.parquet as pq
import pytest
import torch

from hvd.bundle.manifest import Bundle
from hvd.engine.loading import load_runtime
from hvd.targets.model import Model
from hvd_train.traces.generation import BatchGenerator, batches
from runs import error_of, flip_bit, hvd_train, sentences, table, write_config, write_jsonl
from tiny import save_tiny, stock_greedy, tiny_model

PROMPTS = [[7], [1, 2, 3], [9, 8, 7, 6, 5], [4] * 11, list(range(30))]


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 6})]
)
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_a_ragged_batch_equals_generate_prompt_by_prompt(family, changes, penalty):
    model = tiny_model(family, **changes)
    model.generation_config.repetition_penalty = penalty
    ends = [stock_greedy(model, PROMPTS[row], at)[-1] for row, at in ((0, 3), (2, 9))]
    model.generation_config.eos_token_id = ends
    results = BatchGenerator(load_runtime(Model(model)), 16, batch_tokens=3 * 46)(PROMPTS)
    assert [r.output_ids for r in results] == [stock_greedy(model, p, 16) for p in PROMPTS]
    assert len({len(result.output_ids) for result in results}) > 1

    last = results[-1]
    logits = model(torch.tensor([PROMPTS[-1] + last.output_ids[:-1]])).logits[0, -1]
    probabilities, ids = logits.softmax(0).topk(8)
    assert last.top_ids[-1].tolist() == ids.tolist()
    assert last.top_probs[-1].tolist() == pytest.approx(probabilities.tolist(), abs=1e-6)


def test_batches_fit_the_token_budget():
    spans = [(batch.start, batch.stop) for batch in batches([10, 10, 20, 30, 30, 90], 60)]
    assert spans == [(0, 3), (3, 5), (5, 6)]


def test_fewer_rows_go_on_when_memory_runs_out_and_nothing_finished_is_lost(
    finished, tmp_path, monkeypatch
):
    generate, room = BatchGenerator._generate, 3

    def short_of_memory(self, requests, rows, tops):
        generate(self, requests[:room], min(rows, 3), tops)
        if rows > 3 or room < 3:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(BatchGenerator, "_generate", short_of_memory)
    result = hvd_train(finished.config, tmp_path / "a", "--stage", "traces")
    assert "out of memory" in result.stderr
    outputs = table(tmp_path / "a", "traces")["output_ids"]
    assert outputs.equals(table(finished.output, "traces")["output_ids"])
    room = 1
    failed = hvd_train(finished.config, tmp_path / "b", succeeds=False)
    assert "Out of memory on one prompt" in error_of(failed)
    assert 1 < len(table(tmp_path / "b", "traces")) < 10


def test_an_interrupted_run_goes_on_from_its_shards(finished, tmp_path, monkeypatch):
    sizes, generate = [], BatchGenerator.__call__

    def interrupted_once(self, prompts):
        sizes.append(len(prompts))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return generate(self, prompts)

    monkeypatch.setattr(BatchGenerator, "__call__", interrupted_once)
    hvd_train(finished.config, tmp_path, succeeds=False)
    hvd_train(finished.config, tmp_path, "--stage", "traces")
    assert sum(sizes) == 60 + sizes[1]
    assert table(tmp_path, "traces").equals(table(finished.output, "traces"))


def test_stale_traces_are_not_reused_and_not_lost(tmp_path):
    model = save_tiny(tmp_path / "model")
    config, output = write_config(tmp_path, model), tmp_path / "out"

    def traces(*overrides):
        return hvd_train(config, output, "--stage", "traces", *overrides).stderr

    traces()
    first = table(output, "traces")
    assert "60 new, 0 reused" in traces("traces.max_new_tokens=5")
    assert table(output, "traces")["output_ids"].list.len().to_list() == [5] * 60
    assert "0 new, 60 reused" in traces("traces.batch_tokens=999", "prompts.seed=7")
    assert table(output, "traces").equals(first)
    assert "0 new, 30 reused" in traces("prompts.workloads.words.limit=30")
    assert table(output, "traces")["id"].equals(table(output, "prompts")["id"])
    save_tiny(model, seed=1)
    assert "60 new, 0 reused" in traces()


def rewrite(path, **labels):
    """As a valid file, in which each prompt has another's output."""
    rows = pq.read_table(path)
    rows = rows.set_column(2, rows.field(2), rows["output_ids"].combine_chunks()[::-1])
    pq.write_table(rows.replace_schema_metadata({"hvd.format_version": "1", **labels}), path)


def flip_an_output_bit_after_a_kill(path):
    """A killed run has recorded nothing of its shards."""
    column = pq.ParquetFile(path).metadata.row_group(0).column(2)
    flip_bit(path, column.dictionary_page_offset + column.total_compressed_size - 1)
    for record in path.parents[1].glob(".hvd/traces*.json"):
        record.unlink()


@pytest.mark.parametrize(
    "damage", [rewrite, flip_an_output_bit_after_a_kill, lambda path: path.write_bytes(b"")]
)
def test_a_damaged_shard_is_named_kept_and_made_again(finished, output, damage):
    damage(path := max(output.glob("traces/*.parquet"), key=lambda it: it.stat().st_size))
    damaged = path.read_bytes()
    assert path.name in hvd_train(finished.config, output, "--stage", "traces").stderr
    kept = ("id", "output_ids")
    assert table(output, "traces")[kept].equals(table(finished.output, "traces")[kept])
    assert (output / "set-aside" / "traces-1" / path.name).read_bytes() == damaged


def test_a_retired_shard_is_checked_before_it_returns(finished, output):
    hvd_train(finished.config, output, "--stage", "traces", "traces.max_new_tokens=1")
    rewrite(max(output.glob(".hvd/retired-traces/*"), key=lambda it: it.stat().st_size))
    hvd_train(finished.config, output, "--stage", "traces")
    ours, theirs = (table(run, "traces")["output_ids"] for run in (output, finished.output))
    assert ours.equals(theirs)


def test_a_newer_shard_is_refused(finished, output):
    rewrite(next(output.glob("traces/*.parquet")), **{"hvd.format_version": "3"})
    assert "upgrade hvd" in error_of(hvd_train(finished.config, output, succeeds=False))


def test_logged_ids_outside_the_vocabulary_are_refused(tmp_path):
    rows = [{"prompt": text, "completion": text} for text in sentences(40)]
    model = save_tiny(tmp_path / "model", vocab_size=200, eos_token_id=None)
    config = write_config(tmp_path, model, write_jsonl(tmp_path / "log.jsonl", rows))
    result = hvd_train(config, tmp_path / "out", "traces.source=logged", succeeds=False)
    assert "beyond the 200" in error_of(result)
    assert not list(tmp_path.glob("out/traces/*"))


def test_replay_has_a_row_for_every_token(finished):
    states = table(finished.output, "replay").group_by("id").agg(pl.col("position")).sort("id")
    lengths = table(finished.output, "traces")["output_ids"].list.len()
    assert states["position"].to_list() == [list(range(length)) for length in lengths]


def test_sampled_traces_do_not_depend_on_their_batch(finished, output, tmp_path):
    sampled = "traces.temperature=0.7"
    assert "60 new" in hvd_train(finished.config, output, sampled, "train.threshold=1").stderr
    other = tmp_path / "other"
    hvd_train(finished.config, other, "--stage", "traces", sampled, "traces.batch_tokens=300")
    ours, theirs, greedy = (
        table(it, "traces")["output_ids"] for it in (output, other, finished.output)
    )
    assert ours.equals(theirs)
    assert (ours != greedy).all()
    assert Bundle(output / "export").manifest.as_config()["traces"]["temperature"] == 0.7
