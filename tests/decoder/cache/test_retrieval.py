import numpy as np
import pytest
import torch

from hvd import Decoder
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.automaton import NONE
from hvd.cache.cursor import MATCH_CURSOR
from hvd.cache.retrieval.search import NEIGHBOUR, NEIGHBOURS, Retrieval, find_neighbours
from hvd.cache.retrieval.store import KEY_WORDS, KeyBuffer, KeyedTokens, StateStore
from hvd.engine.readout import as_keys, signs_of
from hvd_train.common.corpus import read_states, read_traces, sample_traces
from tiny import native_model, stock_greedy, tiny_model


def random_sequence(rng, length, vocabulary=5):
    keys = rng.integers(-(2**63), 2**63, (length, KEY_WORDS), np.int64)
    return KeyedTokens(rng.integers(0, vocabulary, length, np.int32), keys)


@pytest.mark.parametrize("seed", range(5))
def test_the_neighbours_are_those_of_a_plain_search(seed):
    rng = np.random.default_rng(seed)
    stored, own = [random_sequence(rng, 40) for _ in range(4)], random_sequence(rng, 30)
    retrieval = Retrieval(StateStore(KeyedTokens.joined(stored)))
    retrieval.own.extend(own)
    cursor = np.zeros(1, MATCH_CURSOR)[0]
    cursor["token"], cursor["entry"] = own.tokens[-1], 29
    tables, found = (retrieval.own.table, retrieval.store.table), np.zeros(NEIGHBOURS, NEIGHBOUR)
    found = found[: find_neighbours(*(it.address for it in tables), cursor, 0, found)]

    expected = [
        (1 - np.unpackbits((key ^ own.keys[-1]).view(np.uint8)).sum() / 256, following)
        for tokens, keys in (own, *stored[::-1])
        for token, key, following in [*zip(tokens, keys, tokens[1:], strict=False)][::-1]
        if token == own.tokens[-1]
    ]
    expected.sort(key=lambda pair: -pair[0])
    assert found[["similarity", "next"]].tolist() == expected[:16]
    assert found["vote"].sum() == pytest.approx(1)


@pytest.mark.parametrize("capacity", [0, 1, 50])
def test_a_full_buffer_keeps_the_newest_tokens(capacity):
    rng, buffer, whole = np.random.default_rng(0), KeyBuffer(capacity), KeyedTokens.joined()
    for length in (3, 20, 20, 20, 70, 1, 0, 45):
        buffer.extend(new := random_sequence(rng, length))
        whole = KeyedTokens(*map(np.concatenate, zip(whole, new, strict=True)))
        held = len(buffer.held.tokens)
        assert min(length, capacity) <= held <= capacity
        np.testing.assert_equal(tuple(buffer.held), tuple(whole.last(held)))


@pytest.mark.parametrize("model", [tiny_model, native_model, lambda: tiny_model("gpt2")])
def test_keys_are_the_signs_of_the_states_that_chose_each_token(model, predictor, cheap_drafts):
    decoder = Decoder(model := model(), predictor=predictor, method="hvd_tree")
    result = decoder.generate(prompt := [3, 1, 4, 1, 5], 40)
    assert result.token_ids == stock_greedy(model, prompt, 40)
    assert result.stats.accepted
    with torch.no_grad():
        whole = torch.tensor([prompt + result.token_ids[:-1]])
        states = model(whole, output_hidden_states=True).hidden_states
    expected = as_keys(signs_of(torch.cat(states[1:], 2)[0, -40:]).numpy())
    tokens, keys = decoder._tenant.states.held.last(41)
    assert tokens.tolist() == [*result.token_ids, NONE]
    assert np.unpackbits((keys[:-1] ^ expected).view(np.uint8)).mean() < 0.001


def test_traces_hold_the_keys_that_decoding_makes(finished):
    trace, prompt = sample_traces(read_traces(finished.output), "test", 1)[0]
    decoder = Decoder.from_pretrained(finished.bundle, method="hvd_tree")
    decoder.generate(prompt, 48)
    live = decoder._tenant.states.held.last(len(trace.output) + 1).rows(slice(-1))
    traced = read_states(finished.output, [trace])[trace.request.id]
    assert traced.tokens.tolist() == [*prompt[1:], *trace.output]
    differing = live.keys ^ traced.last(len(trace.output)).keys
    assert np.unpackbits(differing.view(np.uint8)).mean() < 0.001


def test_retrieval_drafts_what_no_index_holds(predictor, cheap_drafts):
    """A second decoder gets the first one's keys, and nothing else."""
    model, prompt = tiny_model(seed=5), [3, 1, 4]
    first = Decoder(model, predictor=predictor, method="hvd_tree")
    cycles = first.generate(prompt, 100).stats.cycles
    second = first.fork()
    second._tenant.states = first._tenant.states
    assert second.generate(prompt, 100).stats.cycles < 0.75 * cycles


def test_keys_stay_with_their_tenant_and_in_its_saved_cache(predictor, tmp_path):
    decoder = Decoder(tiny_model(), predictor=predictor, method="hvd_tree")
    forgetful = Decoder(tiny_model(), predictor=predictor, method="hvd_tree", remember=False)
    shipped = len(decoder._tenant.states.held.tokens)
    for each in (decoder, forgetful):
        each.generate([3, 1, 4], 20)
    decoder.save_cache(tmp_path / "cache")
    other = decoder.fork()
    counts = [len(it._tenant.states.held.tokens) for it in (decoder, forgetful, other)]
    assert counts == [shipped + 21, shipped, shipped]
    other.load_cache(tmp_path / "cache")
    np.testing.assert_equal(tuple(other._tenant.states.held), tuple(decoder._tenant.states.held))


@pytest.mark.parametrize(
    "change",
    [
        {"state_tokens": np.int32([1, 10])},
        {"state_tokens": np.int32([1, -2])},
        {"state_tokens": np.int32([1])},
        {"state_keys": np.zeros((2, 4), np.int64)},
        {"state_keys": np.zeros((2, 8), np.float32)},
    ],
)
def test_keys_that_the_kernels_cannot_read_are_refused(change):
    whole = {"state_tokens": np.int32([1, 2]), "state_keys": np.zeros((2, 8), np.int64)}
    arrays = WarmCache.empty(10).arrays() | whole
    assert WarmCache.from_arrays(arrays, 10).states.tokens.tolist() == [1, 2]
    with pytest.raises(ValueError, match="state_"):
        WarmCache.from_arrays(arrays | change, 10)
