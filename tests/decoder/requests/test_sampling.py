import itertools
import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from hvd import Decoder, HVDError
from hvd.base.settings import METHODS
from hvd.requests.request import Request
from tiny import stock_greedy, tiny_model

PROMPT = [0, 1, 2, 0, 1, 2, 0, 1]
ALPHABET, LENGTH, SAMPLES = 3, 3, 500
TEMPERATURE = 0.8


@pytest.fixture(scope="module")
def model():
    """It has the bundle's vocabulary, but only ever says three tokens."""
    model = tiny_model("phi", initializer_range=0.04)
    model.lm_head.bias.data[ALPHABET:] = -1e4
    return model


@torch.inference_mode()
def p_value(model, outputs):
    """Of Pearson's test over all whole outputs, against the stock model's probabilities."""
    texts = torch.tensor(list(itertools.product(range(ALPHABET), repeat=LENGTH)))
    ids = torch.cat([torch.tensor(PROMPT).expand(len(texts), -1), texts], 1)
    logits = model(ids).logits[:, -LENGTH - 1 : -1, :ALPHABET] / TEMPERATURE
    expected = len(outputs) * logits.softmax(-1).gather(2, texts[..., None]).prod(1).flatten()
    assert expected.min() >= 5
    counts = Counter(map(tuple, outputs))
    seen = torch.tensor([counts[tuple(text)] for text in texts.tolist()])
    statistic = ((seen - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(texts) - 1) / 2), statistic / 2))


def sample(model, predictor, method, seed):
    decoder = Decoder(model, predictor=predictor, method=method)
    if method == "sv":  # its small models must draft from the same three tokens
        verifier = decoder._runtime.companion
        decoder._runtime.companion = replace(
            verifier, drafter=replace(verifier.drafter, vocabulary=3)
        )
    prompts = [PROMPT] * SAMPLES
    return decoder.generate_batch(
        prompts, LENGTH, batch_size=20, temperature=TEMPERATURE, seed=seed
    )


@pytest.mark.parametrize("method", METHODS)
def test_samples_fit_the_targets_distribution(model, predictor, method, cheap_drafts):
    results = sample(model, predictor, method, seed=SAMPLES * METHODS.index(method))
    assert p_value(model, [result.token_ids for result in results]) > 0.001
    drafted, accepted = (sum(getattr(r.stats, n) for r in results) for n in ("drafted", "accepted"))
    assert method == "greedy" or drafted > accepted > 0


def test_a_rule_that_favours_the_draft_does_not_fit(model, predictor, monkeypatch, cheap_drafts):
    accept = Request.accept

    def lenient(request, tree, logits, choices, peaks):
        logits = logits.clone()
        for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
            logits[parent, token] += TEMPERATURE * math.log(2)
        return accept(request, tree, logits, ())

    monkeypatch.setattr(Request, "accept", lenient)
    results = sample(model, predictor, "suffix", seed=0)
    assert p_value(model, [result.token_ids for result in results]) < 0.001


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_what_generate_samples_after_manual_seed(predictor, method, cheap_drafts):
    model = tiny_model(initializer_range=0.05)
    decoder = Decoder(model, predictor=predictor, method=method)
    for seed, options in enumerate([{"top_k": 0}, {"top_k": 3}, {"top_k": 0, "top_p": 0.3}]):
        torch.manual_seed(seed)
        expected = stock_greedy(model, PROMPT, 25, do_sample=True, temperature=0.1, **options)
        result = decoder.generate(PROMPT, 25, temperature=0.1, seed=seed, **options)
        assert result.token_ids == expected != stock_greedy(model, PROMPT, 25)


@pytest.mark.parametrize(
    "setting",
    [
        {"min_p": 0.5},
        {"typical_p": 0.3},
        {"epsilon_cutoff": 0.01},
        {"eta_cutoff": 0.9},
        {"top_h": 0.4},
    ],
)
def test_the_generation_configs_filters_apply_to_samples(setting):
    model = tiny_model()
    decoder, sampling = Decoder(model), {"temperature": 0.9, "top_k": 0}
    unfiltered = decoder.generate(PROMPT, 15, seed=3, **sampling).token_ids
    model.generation_config.update(do_sample=True, **setting)
    torch.manual_seed(3)
    expected = stock_greedy(model, PROMPT, 15, do_sample=True, **sampling)
    assert decoder.generate(PROMPT, 15, seed=3, **sampling).token_ids == expected != unfiltered


def test_a_draft_model_samples_with_the_targets_noise(model_folder):
    model = tiny_model(initializer_range=0.05)
    decoder = Decoder(model, drafter=model_folder, method="drafter")
    stats = decoder.generate(PROMPT, 40, temperature=1, seed=0).stats
    assert stats.accepted == stats.drafted > 15


def test_seeds_repeat_and_the_rows_of_a_batch_differ():
    decoder = Decoder(tiny_model())
    first, second = decoder.generate_batch([PROMPT] * 2, 12, temperature=1, seed=7)
    assert first.token_ids != second.token_ids
    assert second.token_ids == decoder.generate(PROMPT, 12, temperature=1, seed=8).token_ids
    unseeded = [decoder.generate(PROMPT, 12, temperature=1).token_ids for _ in range(2)]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize("options", [{"top_k": 5, "top_p": 0.5, "seed": 1}, {"temperature": 0}])
def test_without_a_temperature_it_is_greedy(options):
    model = tiny_model()
    model.generation_config.update(do_sample=True, temperature=2.0)
    assert Decoder(model).generate(PROMPT, 12, **options).token_ids == stock_greedy(
        model, PROMPT, 12
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"seed": -1},
        {"stop": [""]},
        {"stop": 5},
        {"tools": "{"},
        {"temprature": 1},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(HVDError, match=next(iter(options))):
        Decoder(tiny_model()).generate(PROMPT, **options)
