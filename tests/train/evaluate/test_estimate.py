import json
import random
import shutil

import pytest

from hvd_train.evaluate.estimate.costs import ServerCosts
from hvd_train.evaluate.estimate.verdict import verdict
from runs import error_of, hvd_train, metrics_of, sentences, table, write_jsonl

SMALL = ["train.hidden_size=32", "train.acceptance.epochs=2", "export.tuning_tokens=200"]


def logged_calls(sessions, answer="Certainly, I have looked it up for you: {}"):
    """A row for each call, as a proxy logs them."""
    rows = []
    for number, text in enumerate(sentences(sessions)):
        messages = [{"role": "system", "content": "Be brief."}]
        for turn in range(3):
            messages = [*messages, {"role": "user", "content": f"{turn}: {text}"}]
            reply = answer(number, turn) if callable(answer) else answer.format(text[turn:])
            rows.append({"session_id": f"s{number}", "messages": messages, "response": reply})
            messages = [*messages, {"role": "assistant", "content": reply}]
    return rows


@pytest.fixture(scope="module")
def estimate(tmp_path_factory, model_folder):
    weightless = shutil.copytree(model_folder, tmp_path_factory.mktemp("estimate") / "model")
    (weightless / "model.safetensors").unlink()

    def run(rows, *arguments, **options):
        folder = tmp_path_factory.mktemp("estimate")
        logs = write_jsonl(folder / "calls.jsonl", rows)
        arguments = ["--estimate", logs, f"target.model={weightless}", *SMALL, *arguments]
        return hvd_train(None, folder / "out", *arguments, **options), folder / "out"

    return run


@pytest.fixture(scope="module")
def estimated(estimate):
    return estimate(logged_calls(30))


def test_the_answer_has_both_servers_with_intervals(estimated):
    result, output = estimated
    metrics = metrics_of(output)
    assert "Calls read: 90" in result.stdout
    assert "Sessions: 30" in result.stdout
    assert metrics["serving"]["hvd"]["trained"]
    for figures in metrics["serving"].values():
        steps = [figures[f"tokens_per_step{end}"] for end in ("_low", "", "_high")]
        assert 2 < steps[0] < steps[1] < steps[2]
        assert f"{steps[1]:.2f} ({steps[0]:.2f}-{steps[2]:.2f})" in result.stdout
        speedups = [figures["concurrency"][load]["speedup"] for load in ("1", "8", "32")]
        assert steps[1] > speedups[0] > speedups[1] > speedups[2]
    tree = metrics["methods"]["hvd_tree"]
    assert tree["speedup_low"] < tree["speedup"] < tree["speedup_high"]
    assert "ESTIMATE" in (output / "report" / "index.html").read_text().upper()


def test_ids_and_the_order_of_rows_change_nothing(estimate, estimated):
    rows = [{key: row[key] for key in ("messages", "response")} for row in logged_calls(30)]
    random.Random(0).shuffle(rows)
    _, output = estimate(rows)
    assert metrics_of(output) == metrics_of(estimated[1])
    assert table(output, "prompts").unique(["group", "split"]).height == 30


@pytest.mark.parametrize(("sessions", "caution"), [(1, "of one session"), (4, "Only 4 sessions")])
def test_little_data_gets_an_answer_and_a_caution(estimate, sessions, caution):
    result, output = estimate(logged_calls(sessions))
    metrics = metrics_of(output)
    assert not metrics["serving"]["hvd"]["trained"]
    assert metrics["serving_conditions"]["calls"] == 3 * sessions
    assert caution in " ".join(result.stdout.split())
    assert not (output / "export").exists()


def test_it_says_when_nothing_can_be_drafted(estimate):
    def noise(*seed):
        return "".join(map(chr, random.Random(str(seed)).choices(range(33, 127), k=60)))

    result, output = estimate(logged_calls(3, noise))
    assert metrics_of(output)["verdict"]["pays"] is False
    assert "This will not pay" in result.stdout


def test_outputs_that_loop_are_counted_apart(estimate):
    def answer(session, turn):
        return "ha " * 90 if session == 0 else f"Here is number {session}, part {turn}."

    result, output = estimate(logged_calls(3, answer))
    metrics = metrics_of(output)
    assert (metrics["looping_prompts"], metrics["serving_conditions"]["calls"]) == (3, 6)
    assert metrics["looping"]["suffix"]["speedup"] > 2 * metrics["methods"]["suffix"]["speedup"]
    assert "3 of 9 outputs end in a repetition loop" in result.stdout


def test_large_logs_are_counted_whole_and_scored_on_a_sample(estimate):
    _, output = estimate(logged_calls(100), "traces.sample_tokens=6000")
    read = json.loads((output / "prompts" / "summary.json").read_text())
    assert read["skipped"] == {"more calls than traces.sample_tokens needs": 300 - read["calls"]}
    assert 4000 < table(output, "traces")["output_ids"].list.len().sum() < 9000


def test_options_that_contradict_an_estimate_are_named(estimate):
    failed, _ = estimate(logged_calls(1), "--stage", "train", succeeds=False)
    assert "--stage" in error_of(failed)


def test_a_full_batch_shares_the_weights_but_not_the_tokens():
    costs = ServerCosts(token=0.01, context_token=0.001, pair=0, proposer=0, pass_seconds=0.01)
    step = 1 + 0.01 * (8 * 5 - 1) + 8 * 0.001 * 200  # eight requests, each with four drafted
    assert costs.share(8).of_pass(5, 200, 0) == pytest.approx(step / 8)


@pytest.mark.parametrize(
    ("speedup", "over_suffix", "error", "pays"),
    [
        (2, 1.3, 0.2, True),
        (2, 1.3, 0.4, None),
        (2, 1.01, 0.1, None),
        (2, 1.01, 0.01, False),
        (1.02, 1.2, 0.01, False),
    ],
)
def test_hvd_pays_only_if_it_surely_beats_plain_and_suffix(speedup, over_suffix, error, pays):
    ours = {
        name + end: value + side * error
        for name, value in (("speedup", speedup), ("over_suffix", over_suffix))
        for end, side in (("_low", -1), ("", 0), ("_high", 1))
    }
    suffix = {"concurrency": {"1": {"speedup": speedup / over_suffix}}}
    serving = {
        "hvd": {"trained": True, "concurrency": {"1": ours}},
        "vllm_suffix": suffix | {"longer_drafts": suffix},
    }
    assert verdict(serving)[0] is pays


def test_measured_passes_replace_the_straight_line_as_far_as_they_go():
    costs = ServerCosts(0.1, 0, 0, 0, 0.01, [(4, 1.0), (8, 2.0)])
    assert costs.share(1).of_pass([1, 4, 6, 8, 18]) == pytest.approx([1, 1, 1.5, 2, 3])
    assert costs.share(2).of_pass([2, 3, 9]) == pytest.approx([0.5, 0.75, 1.5])
