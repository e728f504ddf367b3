"""A caller's cache goes into `custom_generate`, and the one that comes out can be used again."""

from functools import partial

import pytest
import torch
from transformers import DynamicCache, StaticCache

from heads import VECTORS, target
from hvd import Decoder
from tiny import RECURRENT, SHARING, native_model, tiny_model

PROMPT = [5, 9, 21, 5, 9, 21, 5, 9, 30, 5, 9]
MODELS = {
    "lean": tiny_model,
    "native": native_model,
    "shared keys": partial(tiny_model, "gemma4_text", **SHARING),
    "chains": partial(tiny_model, "bloom", attention="eager"),
    "recurrent": partial(tiny_model, "qwen3_5_text", **RECURRENT),
}


def chat(model, loops, rows=(PROMPT,), cache=None, only_new_ids=False):
    """A turn for each loop. Returns each one's tokens and logits, and the cache's length."""
    ids, turns = torch.tensor(rows), []
    mask = (ids.cumsum(1) > 0).long()  # leading zeros are padding
    for loop in loops:
        output = model.generate(
            ids[:, cache.get_seq_length() :] if only_new_ids and turns else ids,
            attention_mask=mask,
            cache=cache,
            max_new_tokens=5,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
            custom_generate=loop,
        )
        assert cache is None or output.past_key_values is cache
        cache, new = output.past_key_values, output.sequences[:, -5:]
        turns.append((new, output.logits, int(cache.get_seq_length())))
        ids = torch.cat([ids, new, torch.tensor([[8, 2]] * len(ids))], 1)
        mask = torch.nn.functional.pad(mask, (0, 7), value=1)
    return turns


def assert_same_chat(model, decoder, make_cache=lambda: None, **how):
    ours = chat(model, [decoder, decoder, None, decoder], cache=make_cache(), **how)
    theirs = chat(model, [None] * 4, cache=make_cache(), **how)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("error:.*own loop")
@pytest.mark.parametrize("name", MODELS)
def test_turns_with_and_without_the_decoder_share_a_cache(name):
    model = MODELS[name]()
    assert_same_chat(model, Decoder(model))


@pytest.mark.filterwarnings("error:.*own loop")
@pytest.mark.parametrize("name", ["lean", "shared keys"])
def test_a_padded_batch_fills_the_callers_empty_cache(name, cheap_drafts):
    model = MODELS[name]()
    rows, empty = [PROMPT, [0] * 8 + PROMPT[:3]], partial(DynamicCache, config=model.config)
    assert_same_chat(model, Decoder(model), empty, rows=rows)


def test_cached_tokens_are_not_read_again():
    model, widths = tiny_model("gpt2"), []
    decoder = Decoder(model, method="greedy")
    model.transformer.wte.register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape[1]))
    chat(model, [decoder, decoder])
    assert widths == [11, 1, 1, 1, 1, 3, 1, 1, 1, 1]


def test_a_head_drafts_after_a_cache_that_holds_no_hidden_states():
    model = target()
    assert_same_chat(model, Decoder(model, drafter=VECTORS / "llama" / "head", method="drafter"))


@pytest.mark.parametrize(
    ("name", "is_static", "how"),
    [
        ("lean", True, {}),
        ("lean", False, {"only_new_ids": True}),
        ("chains", False, {"rows": [[0, 0, *PROMPT]]}),
    ],
)
def test_a_cache_that_we_cannot_take_runs_in_the_stock_loop(name, is_static, how):
    model = MODELS[name]()
    make_cache = partial(StaticCache, model.config, 64) if is_static else lambda: None
    with pytest.warns(UserWarning, match="own loop"):
        assert_same_chat(model, Decoder(model), make_cache, **how)
