"""The server outlives requests that want too much memory, and logits that are no numbers."""

import pytest
import torch

from hvd import HVDError
from hvd.targets.slots import SlotSession
from limited_memory import LimitedMemory
from servers import running
from tiny import tiny_model, tiny_tokenizer

BAD = 255


def saved(folder, spoiled):
    model = tiny_model()
    model.model.embed_tokens.weight.data[spoiled] = torch.nan
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running(model=saved(tmp_path_factory.mktemp("model"), BAD), method="greedy") as server:
        yield server


def ask(served, prompt, **options):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    return served.http.post("/v1/completions", json=body | options)


def test_choices_take_turns_and_a_prompt_that_never_fits_is_refused(served, monkeypatch):
    memory = LimitedMemory(monkeypatch, served.backend.model, 1000)
    faults = served.metric("hvd_faults_total")
    choices = ask(served, [5] * 300, n=8).json()["choices"]
    assert [it["token_ids"] for it in choices] == [served.complete([5] * 300, 4)[0]] * 8
    assert memory.peak > 600 and served.metric("hvd_faults_total") == faults
    refusal = ask(served, [6] * 2000)
    assert refusal.status_code == 503 and "memory" in refusal.json()["error"]["message"]
    assert ask(served, [7]).status_code == 200


def test_after_an_allocation_fails_fewer_requests_run(served, monkeypatch):
    wanted, verify, widths, most = served.complete([8], 4)[0], SlotSession.verify, [], [2]

    def short_of_memory(session, blocks):
        widths.append(len(blocks))
        if len(blocks) > most[0]:
            raise MemoryError
        return verify(session, blocks)

    monkeypatch.setattr(SlotSession, "verify", short_of_memory)
    assert [it["token_ids"] for it in ask(served, [8], n=8).json()["choices"]] == [wanted] * 8
    assert widths[:3] == [8, 4, 2]
    most[0] = 0
    assert ask(served, [8], n=2).json()["error"]["code"] == "out_of_memory"
    most[0] = 2
    assert served.complete([8], 4)[0] == wanted
    assert not served.backend.runtime.budget.grants


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"logprobs": 2, "n": 2}])
def test_logits_that_are_no_numbers_are_a_fault_of_the_server(served, options):
    answer = ask(served, [1, BAD, 2], **options)
    assert (answer.status_code, answer.json()["error"]["type"]) == (500, "server_error")
    assert ask(served, [1, 2], **options).status_code == 200


def test_a_model_without_numbers_is_refused_at_the_start(tmp_path):
    with pytest.raises(HVDError, match="NaN"), running(model=saved(tmp_path, slice(None))):
        pass
