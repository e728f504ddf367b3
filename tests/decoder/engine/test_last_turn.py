import random

import pytest

from heads import VECTORS, target
from hvd import Decoder
from hvd.targets.lean.fixed import FixedSession, FixedTarget
from hvd.targets.lean.graphs import Graphs
from hvd.targets.slots import SlotSession
from hvd_train.evaluate.timing import run_request
from tiny import native_model, stock_greedy, tiny_model


@pytest.fixture
def unseen(monkeypatch):
    """How many tokens each pass had to read before its tree."""
    counts, run = [], SlotSession._run

    def counting(self, blocks):
        counts.append(len(blocks[0].unseen))
        return run(self, blocks)

    monkeypatch.setattr(SlotSession, "_run", counting)
    return counts


@pytest.mark.parametrize("family", ["llama", "gpt2", "native", "fixed shapes"])
def test_turns_that_grow_shrink_and_branch_equal_generate(family):
    model, rng = tiny_model("gpt2" if family == "gpt2" else "llama"), random.Random(0)
    model = native_model() if family == "native" else model
    decoder, history = Decoder(model), []
    if family == "fixed shapes":
        ours = decoder._runtime.model
        ours.target = FixedTarget(ours.target.model, Graphs("cpu", lambda run: run))
    for _ in range(12):
        kept = rng.choice([0, len(history), len(history), rng.randint(0, len(history))])
        prompt = history[:kept] + rng.choices(range(200), k=rng.choice([0, 1, 90]) if kept else 9)
        output = decoder.generate(prompt, 10).token_ids
        assert output == stock_greedy(model, prompt, 10)
        history = prompt + output
        if family == "fixed shapes":  # the kept session must not lock the static buffer
            assert isinstance(decoder._tenant.last_turn._kept.target, FixedSession)


def test_a_turn_reads_only_its_new_tokens(unseen):
    decoder, prompt = Decoder(tiny_model()), list(range(100))
    prompt += [*decoder.generate(prompt, 10).token_ids, 7, 8, 9]
    unseen.clear()
    decoder.generate(prompt, 5)
    assert sum(unseen) == 3


@pytest.mark.parametrize("kind", ["head", "small model"])
def test_a_drafter_resumes_too_and_drafts_as_a_fresh_one(kind, unseen):
    model, rng = target(), random.Random(0)
    model.generation_config.eos_token_id = None
    drafter = VECTORS / "llama" / ("head" if kind == "head" else "target")
    decoder, history = Decoder(model, drafter=drafter, method="drafter"), list(range(30))
    decoder.generate(history, 2)
    for dropped in (0, 1, 12, 0, 3):
        prompt = history[: len(history) - dropped] + rng.choices(range(200), k=3)
        unseen.clear()
        resumed = decoder.generate(prompt, 10)
        assert max(unseen) <= 4
        fresh = decoder.fork().generate(prompt, 10)
        assert resumed.token_ids == fresh.token_ids
        assert (resumed.stats.drafted, resumed.stats.cycles) == (
            fresh.stats.drafted,
            fresh.stats.cycles,
        )
        history = prompt + resumed.token_ids


def test_a_timed_run_reuses_nothing(unseen):
    decoder, prompt = Decoder(tiny_model()), list(range(100))
    unseen.clear()
    for _ in range(2):
        run_request(decoder._runtime, prompt, 5, decoder._policy, decoder._tenant)
    assert sum(unseen) == 2 * 99


def test_an_overflow_stays_within_its_request():
    model = tiny_model()
    model.model.embed_tokens.weight.data[77] = float("inf")
    decoder = Decoder(model, method="greedy")
    decoder.generate([1, 9, 77, 3], 6)
    assert decoder.generate([1, 5, 6], 6).token_ids == stock_greedy(model, [1, 5, 6], 6)


def test_a_short_request_gives_a_long_ones_memory_back():
    decoder = Decoder(tiny_model(), method="greedy")
    decoder.generate([1] * 4095, 2)
    decoder.generate([1, 2], 2)
    assert decoder._tenant.last_turn._kept.target.memory.shape[3] < 100


def test_graphs_are_used_again_once_an_interrupted_request_is_gone():
    decoder = Decoder(tiny_model())
    runtime = decoder._runtime
    runtime.model.target = FixedTarget(runtime.model.target.model, Graphs("cpu", lambda run: run))
    interrupted = runtime.model.target.open(1, 8)
    decoder.generate([1, 2, 3], 4)
    del interrupted
    decoder.generate([1, 2, 4], 4)
    assert isinstance(decoder._tenant.last_turn._kept.target, FixedSession)


def test_tenants_take_the_static_buffer_in_turn():
    model = tiny_model()
    first = Decoder(model)
    first._runtime.model.target = FixedTarget(
        first._runtime.model.target.model, Graphs("cpu", lambda run: run)
    )
    chats = {first: [1, 2, 3], first.fork(): [7, 8, 9]}
    for decoder, chat in [*chats.items()] * 2:
        output = decoder.generate(chat, 6).token_ids
        assert output == stock_greedy(model, chat, 6)
        assert isinstance(decoder._tenant.last_turn._kept.target, FixedSession)
        chat += output
