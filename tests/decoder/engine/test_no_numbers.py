"""Logits that are NaN or infinite fail their own request, and no other."""

import numpy as np
import pytest
import torch

from heads import PROMPT, VECTORS, target
from hvd import Decoder, HVDError
from hvd.engine.loading import load_runtime
from hvd.native.threads import native_lanes
from hvd.requests.options import Options
from hvd.targets.model import Model
from hvd_train.traces.generation import BatchGenerator
from scripted import Scripted
from tiny import native_model, stock_greedy, tiny_model, tiny_tokenizer

BAD, SOUND = 255, [1, 9, 3]
MODELS = {
    "lean": tiny_model,
    "native": native_model,
    "masked": lambda: tiny_model("phi"),
    "chains": lambda: tiny_model("bloom", attention="eager", tie_word_embeddings=False),
}
pytestmark = pytest.mark.usefixtures("cheap_drafts")


def spoiled(path="native", token=BAD):
    """Only one token overflows."""
    model = MODELS[path]()
    model.get_input_embeddings().weight.data[token] = torch.nan
    return model


@pytest.mark.parametrize("quantize", [None, "int8"][: 1 + bool(native_lanes())])
def test_every_way_of_decoding_gives_an_error(quantize):
    model = spoiled()
    decoder, prompt = Decoder(model, tiny_tokenizer(), quantize=quantize), [1, BAD, 3]
    for call in (
        lambda: decoder.generate(prompt, 4),
        lambda: decoder.generate(prompt, 4, temperature=1, top_p=0.9),
        lambda: decoder.generate(prompt, 4, json_schema={"type": "integer"}),
        lambda: list(decoder.stream(prompt, 4)),
        lambda: model.generate(torch.tensor([prompt]), max_new_tokens=4, custom_generate=decoder),
        lambda: BatchGenerator(load_runtime(Model(model, quantize=quantize)), 4, 99)([prompt]),
    ):
        model.generation_config.eos_token_id = 257
        with pytest.raises(HVDError, match="NaN or infinite after 3 tokens"):
            call()
    with pytest.raises(HVDError, match=r"prompts\[1\]: .*NaN"):
        decoder.generate_batch([SOUND, prompt], 4)
    assert len(decoder.generate(SOUND, 4).token_ids) == 4


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_bad_logit_is_enough(value):
    model = tiny_model("phi")
    model.lm_head.bias.data[100] = value
    with pytest.raises(HVDError, match="NaN or infinite"):
        Decoder(model).generate(SOUND, 4)


@pytest.mark.parametrize("path", MODELS)
def test_a_draft_or_another_row_fails_no_sound_request(path):
    model = spoiled(path)
    decoder, wanted = Decoder(model, method="drafter"), stock_greedy(model, SOUND, 8)
    decoder._runtime.fallback = Scripted(SOUND, [*wanted[:2], *[BAD] * 9])
    requests = [decoder._prepare(it, 8, Options()).request for it in (SOUND, [1, BAD, 3])]
    engine, faults = decoder._engine_for(requests, 2), 0
    while not engine.is_idle:
        try:
            engine.step()
        except HVDError:
            faults += 1
    assert (faults, requests[0].output, requests[1].output) == (1, wanted, [])
    assert not requests[0].may_draft


def test_a_spoiled_draft_leaves_generates_scores_and_cache_right():
    model, ids = spoiled("lean"), torch.tensor([SOUND])
    how = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    decoder, wanted = Decoder(model, method="drafter"), model.generate(ids, **how)
    decoder._runtime.fallback = Scripted(SOUND, [BAD] * 9)
    found = model.generate(ids, custom_generate=decoder, **how)
    torch.testing.assert_close(found.logits, wanted.logits)
    keys = (it.past_key_values.layers[1].keys for it in (found, wanted))
    torch.testing.assert_close(*keys)


def test_an_overflow_in_the_output_ends_it_there_and_is_not_learnt():
    output = stock_greedy(native_model(), SOUND, 4)
    decoder = Decoder(spoiled(token=output[-1]))
    with pytest.raises(HVDError, match=f"after {4 + output.index(output[-1])} tokens"):
        decoder.generate(SOUND, 9)
    assert np.isfinite(decoder._tenant.learned.successors.probabilities).all()


@pytest.mark.parametrize(
    ("kind", "method"), [("head", "drafter"), ("model", "drafter"), ("model", "hvd_tree")]
)
def test_a_drafter_without_numbers_fails_no_request(kind, method, predictor, tmp_path):
    model = target() if kind == "head" else tiny_model()
    if kind == "head":
        decoder = Decoder(model, drafter=VECTORS / "llama" / "head", method=method)
        head = decoder._runtime.fallback.head
        fuse = head.fuse
        head.fuse = lambda features: fuse(features) * torch.nan
    else:
        spoiled("lean", token=slice(None)).save_pretrained(tmp_path)
        decoder = Decoder(model, predictor=predictor, drafter=tmp_path, method=method)
    results = decoder.generate_batch([PROMPT, PROMPT[1:]], 8)
    assert [it.token_ids for it in results] == [stock_greedy(model, PROMPT[n:], 8) for n in (0, 1)]
    assert np.isfinite(decoder._tenant.learned.calibration).all()
