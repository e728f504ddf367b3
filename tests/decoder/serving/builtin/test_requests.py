"""Requests as real clients send them, the limits on their bodies, and what they cost the log."""

import asyncio
import json
import shutil

import pytest

from hvd.base.keys import key_digest
from hvd.serving.builtin import bodies, call_log, preparation
from hvd.serving.builtin.bodies import Bodies, Share
from hvd.serving.builtin.errors import ApiError
from servers import running, script, wait_until

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def chat(served, **options):
    body = HELLO | {"temperature": 0, "max_tokens": 4, "return_token_ids": True} | options
    return served.http.post("/v1/chat/completions", content=json.dumps(body))


def test_options_that_cannot_change_the_answer_are_ignored(served):
    harmless = {"store": True, "service_tier": "flex", "cache_prompt": False, "keep_alive": "5m"}
    harmless |= {"reasoning_effort": "high", "verbosity": "low", "typical_p": 1.0, "functions": []}
    harmless |= {"stream_options": {"include_obfuscation": True}, "user": 7, "metadata": {"a": 1}}
    assert chat(served, **harmless).json()["choices"] == chat(served).json()["choices"]
    assert chat(served, typical_p=0.5).json()["error"]["param"] == "typical_p"


@pytest.mark.parametrize("limit", [{"max_tokens": -1}, {"max_completion_tokens": 10**12}])
def test_a_limit_beyond_the_context_is_lowered(served, limit):
    answer = chat(served, messages=[{"role": "user", "content": "a" * 4060}], **limit).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == (
        "length",
        4096,
    )


def test_an_overflow_is_worded_as_openai_words_it(served):
    error = chat(served, messages=[{"role": "user", "content": "a" * 5000}]).json()["error"]
    assert error["message"] == (
        "This model's maximum context length is 4096 tokens. However, your messages resulted in "
        "5019 tokens. Please reduce the length of the messages."
    )
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")


def test_half_a_surrogate_pair_is_replaced_wherever_it_stands(served):
    calls = [{"function": {"name": "f", "arguments": '{"b": "\\ud83d"}'}}, {"function": {}}]
    messages = [
        {"role": "user", "content": "a\ud83d \U0001f9a9"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "content": "\ude00c"},
    ]
    answer = chat(served, messages=messages, stop="\ud83d", session_id="\ud83d").json()
    prompt = served.backend.tokenizer.decode(answer["prompt_token_ids"])
    assert all(text in prompt for text in ("a\ufffd \U0001f9a9", '"b": "\ufffd"', "\ufffdc"))


def test_offsets_point_at_each_tokens_character(served, monkeypatch):
    script(monkeypatch, served, lambda prompt: "a\U0001f9a9\u00e9b")
    body = {"prompt": "x", "logprobs": 0, "temperature": 0}
    [choice] = served.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 1, 2, 2, 3]


def test_logprobs_cannot_fill_the_memory(served, monkeypatch):
    monkeypatch.setattr(preparation, "MOST_LOGPROBS_OF_A_CALL", 60)
    answer = chat(served, max_tokens=99, n=2, logprobs=True, top_logprobs=5).json()
    assert [(len(it["token_ids"]), it["finish_reason"]) for it in answer["choices"]] == [
        (5, "length")
    ] * 2


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"messages": HELLO["messages"] * 20_001}, 400, "at most 20000"),
        ({"messages": [1] * 300_000}, 400, "messages.0"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}] * 3_000}, 400, "at most 2048"),
        ({"metadata": {"a": [[]] * 100_000}}, 413, "100,000 objects and lists"),
        ({"logit_bias": dict.fromkeys(range(20_001), 1)}, 413, "20,000 keys"),
        ({"metadata": json.loads('{"a":' * 200 + "1" + "}" * 200)}, 400, "200 levels"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_past_a_limit_is_refused_by_name(served, body, status, words):
    response = chat(served, **body)
    assert (response.status_code, words in response.text) == (status, True)


def test_values_are_counted_outside_strings_only():
    assert bodies.decoded_size(json.dumps({"a": '[{,\\"' * 10**6}).encode()) < 1000
    with pytest.raises(ApiError, match="1,000,000 values"):
        bodies.decoded_size(json.dumps([1] * 1_000_001).encode())


def test_stalled_bodies_give_way_and_time_out(monkeypatch):
    monkeypatch.setattr(bodies, "_LEAST_BUDGET", 0)
    monkeypatch.setattr(bodies, "_SILENT_SECONDS", 0.05)

    async def upload(budget, size, stalls):
        async def pieces():
            yield bytes(size)
            await asyncio.sleep(99 * stalls)

        try:
            return len(await budget.receive(Share(), pieces(), 0))
        except ApiError as error:
            return error.status

    async def all_at_once():
        budget = Bodies(most_mb=1)
        stalled = [upload(budget, 934_464, stalls=True) for _ in range(12)]
        return await asyncio.gather(*stalled, upload(budget, 1000, stalls=False))

    *stalled, small = asyncio.run(all_at_once())
    assert (small, set(stalled)) == (1000, {408, 429})
    assert stalled.count(408) == 7


def test_every_request_gives_its_share_of_the_budget_back(served):
    routes = served.server._http.config.app.routes[0].endpoint.__self__
    for options in ({}, {"stream": True}, {"n": 0}, {"user": "a" * 10**6}, {"model": "other"}):
        chat(served, **options)
    wait_until(lambda: not routes._bodies._used and not routes._bodies._shares)


def test_the_log_names_keys_bounds_choices_outlasts_its_folder_and_counts_its_losses(
    native_folder, tmp_path, monkeypatch
):
    logs = tmp_path / "logs"
    with running(model=native_folder, log=logs, api_key=["alice", "bob"]) as served:
        for key in ("alice", "bob"):
            served.http.headers["authorization"] = f"Bearer {key}"
            chat(served, n=2)
        [file] = logs.iterdir()
        lines = [json.loads(line) for line in file.read_text().splitlines()]
        assert [line["key"] for line in lines] == [key_digest("alice"), key_digest("bob")]
        assert lines[0]["session_id"] != lines[1]["session_id"]
        assert [it["token_ids"] for it in lines[0]["other_choices"]] == [lines[0]["token_ids"]]
        assert "alice" not in file.read_text()

        shutil.rmtree(logs)
        response = chat(served, messages=[{"role": "user", "content": "a" * 3000}], n=128)
        assert file.stat().st_size < 6 * len(response.request.content)
        assert logs.stat().st_mode & 0o777 == 0o700

        before = served.metric("hvd_lost_log_lines_total")
        monkeypatch.setattr(call_log, "open", lambda *given, **how: 1 / 0, raising=False)
        assert chat(served).is_success
        assert served.metric("hvd_lost_log_lines_total") == before + 1
