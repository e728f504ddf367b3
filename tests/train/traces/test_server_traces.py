import json
import os
import signal
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hvd_train.traces import server as client
from runs import catching_signals, edit_manifest, error_of, hvd_train, metrics_of, table
from tiny import tiny_tokenizer

KEY = "sk-made-up-for-this-test"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with mock.lock:
            mock.bodies.append(body)
            number, mock.busy = len(mock.bodies), mock.busy + 1
            mock.most_busy = max(mock.most_busy, mock.busy)
        time.sleep(0.01)
        status, answer = mock.answer(number, body)
        if self.path != "/v1/completions" or self.headers["Authorization"] != f"Bearer {KEY}":
            status, answer = 401, {"error": f"bad key {self.headers['Authorization']}"}
        with mock.lock:
            mock.busy -= 1
        with suppress(ConnectionError):  # the run was stopped
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


def echo(number, body):
    return 200, {"choices": [{"token_ids": body["prompt"], "text": "?", "finish_reason": "stop"}]}


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(client, "FIRST_WAIT_S", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.answer, server.lock = [], echo, threading.Lock()
        server.busy = server.most_busy = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(mock, finished, tmp_path):
    url = f"http://127.0.0.1:{mock.server_port}/v1"
    options = [
        "traces.source=server",
        f"traces.server={{url: '{url}', concurrency: 4, retries: 3}}",
    ]
    return lambda *more, **kw: hvd_train(finished.config, tmp_path, *options, *more, **kw)


def assert_echoed(output):
    prompts = table(output, "prompts")["prompt_ids"].to_list()
    assert table(output, "traces")["output_ids"].to_list() == prompts


def test_a_server_gives_traces_concurrently_and_the_key_stays_out_of_the_files(run, mock, tmp_path):
    result = run("train.wandb=offline")
    assert_echoed(tmp_path)
    assert 1 < mock.most_busy <= 4
    assert (mock.bodies[0]["temperature"], mock.bodies[0]["max_tokens"]) == (0, 48)
    assert metrics_of(tmp_path)["estimate"]
    assert KEY not in result.output
    assert not any(KEY.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_evaluating_a_bundle_asks_its_server_but_no_other_host_unbidden(
    run, mock, finished, tmp_path, monkeypatch
):
    run("--stage", "export")
    monkeypatch.setattr("hvd_train.common.target.load_model", None)
    mock.bodies.clear()
    prompts = finished.config.with_name("rows.jsonl")
    arguments = None, tmp_path / "scored", "--evaluate", tmp_path / "export", "--prompts", prompts
    hvd_train(*arguments, "--stage", "evaluate", "prompts.workloads.prompts.limit=5")
    assert len(mock.bodies) == 5
    assert metrics_of(tmp_path / "scored")["estimate"]

    traces = {"source": "server", "server": {"url": "http://elsewhere.invalid"}}
    edit_manifest(tmp_path / "export", training={"traces": traces})
    monkeypatch.setattr(client.Server, "complete_all", None)  # nothing is sent, whatever happens
    assert "to allow that" in error_of(hvd_train(*arguments, succeeds=False))


def test_busy_and_failing_answers_are_retried(run, mock, tmp_path):
    faults = {2: 429, 3: 503, 20: 500}
    mock.answer = lambda number, body: (faults[number], {}) if number in faults else echo(0, body)
    run("--stage", "traces")
    assert_echoed(tmp_path)
    assert len(mock.bodies) == 63


def test_retries_are_bounded_and_the_run_resumes(run, mock, tmp_path):
    mock.answer = lambda number, body: echo(0, body) if number <= 25 else (503, {"error": "down"})
    assert "answered 503 in" in error_of(run(succeeds=False))
    assert len(mock.bodies) <= 25 + 4 * 5  # each connection tries four times, then a trivial prompt
    mock.answer = echo
    assert "35 new, 25 reused" in run("--stage", "traces").stderr
    assert_echoed(tmp_path)


@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": "too long"}),
        (500, {"error": "\x1b[2J"}),
        (200, {"choices": [{"text": "", "finish_reason": "content_filter"}]}),
    ],
)
def test_a_prompt_that_the_server_refuses_is_named_and_skipped(run, mock, tmp_path, refusal):
    def picky(number, body):
        return refusal if body["prompt"] == mock.bodies[0]["prompt"] else echo(0, body)

    mock.answer = picky
    notes = run("--stage", "replay").stderr
    (skipped,) = set(table(tmp_path, "prompts")["id"]) - set(table(tmp_path, "replay")["id"])
    assert f"Skipped {skipped}" in notes
    assert skipped in error_of(run("prompts.strict=true", succeeds=False))
    mock.answer = echo
    assert "1 new, 59 reused" in run("--stage", "traces").stderr


@pytest.mark.parametrize("token", [260, -1, 2**40])
def test_ids_outside_the_vocabulary_are_refused(run, mock, tmp_path, token):
    mock.answer = lambda number, body: echo(0, {"prompt": [1, token]})
    assert f"token id {token}" in error_of(run(succeeds=False))
    assert not list(tmp_path.glob("traces/*"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_whose_server_hangs_and_keeps_its_answers(run, mock, monkeypatch, stop):
    ended = threading.Event()

    def hanging(number, body):
        if number == 14:  # now all four connections hang
            os.kill(os.getpid(), stop)
        if number > 10:
            ended.wait(60)
        return echo(0, body)

    mock.answer = hanging
    with catching_signals(monkeypatch):
        result = run(succeeds=False)
    assert (result.exit_code, mock.busy) == (128 + stop, 4)
    ended.set()
    mock.answer = echo
    assert "50 new, 10 reused" in run("--stage", "traces").stderr


def test_a_server_without_token_ids_has_its_text_encoded(run, mock, tmp_path):
    def strict(number, body):
        if "return_token_ids" in body:
            return 400, {"error": "unknown field"}
        return 200, {"choices": [{"text": "Fine.", "finish_reason": "stop"}]}

    mock.answer = strict
    assert "no token ids" in run("--stage", "traces").stderr
    assert table(tmp_path, "traces")["output_ids"][0].to_list() == tiny_tokenizer().encode(
        "Fine.<end>"
    )


def test_a_refused_key_is_not_retried_or_repeated(run, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    message = error_of(run(succeeds=False))
    assert "set OPENAI_API_KEY" in message
    assert "sk-wrong" not in message
    assert len(mock.bodies) <= 4


def test_an_answer_that_is_no_completion_is_named(run, mock):
    mock.answer = lambda number, body: (200, {"hello": 1})
    assert "gave no completion" in error_of(run(succeeds=False))


def test_a_key_in_the_address_is_refused(run, mock):
    url = f"traces.server.url=http://me:secret@127.0.0.1:{mock.server_port}"
    message = error_of(run(url, succeeds=False))
    assert "plain address" in message
    assert "secret" not in message
