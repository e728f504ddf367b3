import polars as pl
import pyarrow.parquet as pq
import pytest
import torch

from hvd.targets.model import Model
from hvd_train.traces import generation
from hvd_train.traces.generation import batches, generate_batch
from runs import error_of, hvd_train, table, write_config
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
    results = generate_batch(Model(model), PROMPTS, 16, rows=3)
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


def test_the_budget_halves_when_memory_runs_out(finished, tmp_path, monkeypatch):
    room = 3

    def short_of_memory(model, prompts, most, rows):
        if rows > room:
            raise torch.OutOfMemoryError
        return generate_batch(model, prompts, most, rows)

    monkeypatch.setattr(generation, "generate_batch", short_of_memory)
    result = hvd_train(finished.config, tmp_path / "a", "--stage", "traces")
    assert "out of memory" in result.stderr
    outputs = table(tmp_path / "a", "traces")["output_ids"]
    assert outputs.equals(table(finished.output, "traces")["output_ids"])
    room = 0
    failed = hvd_train(finished.config, tmp_path / "b", succeeds=False)
    assert "Out of memory on one prompt" in error_of(failed)


def test_an_interrupted_run_goes_on_from_its_shards(finished, tmp_path, monkeypatch):
    sizes = []

    def interrupted_once(model, prompts, most, rows):
        sizes.append(len(prompts))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return generate_batch(model, prompts, most, rows)

    monkeypatch.setattr(generation, "generate_batch", interrupted_once)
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


def test_a_newer_or_damaged_shard_is_named(finished, output):
    path = next((output / "traces").glob("*.parquet"))
    newer = pq.read_table(path).replace_schema_metadata({"hvd.format_version": "2"})
    pq.write_table(newer, path)
    assert "upgrade hvd" in error_of(hvd_train(finished.config, output, succeeds=False))
    path.write_bytes(b"damaged")
    assert path.name in error_of(hvd_train(finished.config, output, succeeds=False))


def test_replay_has_a_row_for_every_token(finished):
    states = table(finished.output, "replay").group_by("id").agg(pl.col("position")).sort("id")
    lengths = table(finished.output, "traces")["output_ids"].list.len()
    assert states["position"].to_list() == [list(range(length)) for length in lengths]
