"""A seeded property test: any family, method, prompt and limit gives what `generate` gives."""

import random

import pytest

from hvd import Decoder
from hvd.base.settings import METHODS
from tiny import RECURRENT, WINDOWS, native_model, stock_greedy, tiny_model

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "llama": {},
    "llama native": {},
    "qwen2": {},
    "qwen2 windowed": {"use_sliding_window": True, **WINDOWS},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 4, **EXPERTS},
    "mixtral": {"num_local_experts": 4, **EXPERTS},
    "phi": {},
    "phi3": {},
    "gpt2": {},
    "bloom": {},
    "mistral": {"sliding_window": 6},
    "mistral eager": {"sliding_window": 6, "attention": "eager"},
    "gemma3_text": {"head_dim": 8, **WINDOWS},
    "qwen3_5_text": RECURRENT,
}


@pytest.mark.filterwarnings("error:.*(nothing is drafted|fast path)")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_method_equals_generate_singly_and_in_batches(name, predictor, cheap_drafts):
    rng, make = random.Random(name), native_model if "native" in name else tiny_model
    attention = {"attention": "eager"} if name == "bloom" else {}
    model = make(name.split()[0], initializer_range=0.05, **attention, **FAMILIES[name])
    prompts = [rng.choices(range(6), k=rng.choice([1, 2, 7, 30])) for _ in range(3)]
    model.generation_config.eos_token_id = stock_greedy(model, prompts[0], 9)[-1]
    model.generation_config.min_new_tokens = rng.choice([None, 5])
    expected = [stock_greedy(model, prompt, 24) for prompt in prompts]
    prompts, expected = prompts * 2, expected * 2  # so that the caches have something to offer
    for method in METHODS:
        decoder = Decoder(model, predictor=predictor, method=method)
        limits = [rng.choice([1, 2, 11, 24]) for _ in range(3)]
        singly = [decoder.generate(*case) for case in zip(prompts, limits, strict=False)]
        assert [result.token_ids for result in singly] == [
            tokens[:limit] for tokens, limit in zip(expected, limits, strict=False)
        ]
        batch = decoder.generate_batch(prompts, 24, batch_size=rng.randint(2, 4))
        assert [result.token_ids for result in batch] == expected
        if method == "sv":  # its draft model resembles only one of these
            assert sum(result.stats.drafted for result in batch) > 0
        else:
            assert (sum(result.stats.accepted for result in batch) > 0) == (method != "greedy")
