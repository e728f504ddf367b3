import copy
import pickle
import weakref

import pytest
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList
from transformers.generation import utils

from hvd import Decoder, HVDError
from scripted import scripted
from tiny import stock_greedy, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
PROMPT = [5, 9, 21, 5, 9, 21, 5, 9, 30, 5, 9]
ALONE = {"input_ids": torch.tensor([PROMPT])}
PADDED = {
    "input_ids": torch.tensor([PROMPT, [0] * 7 + PROMPT[:4], [0] * 10 + [7]]),
    "attention_mask": torch.tensor([[1] * 11, [0] * 7 + [1] * 4, [0] * 10 + [1]]),
}


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.fixture(params=["llama", "gpt2"])
def model(request):
    return tiny_model(request.param, eos_token_id=259, pad_token_id=0)


def no_even_tokens_at_odd_places(ids, scores):
    return scores.masked_fill(
        (torch.arange(scores.shape[1]) % 2 == 0) & bool(ids.shape[1] % 2), -1e9
    )


@pytest.mark.filterwarnings("ignore:A batch with")
@pytest.mark.parametrize("inputs", [ALONE, PADDED], ids=["alone", "padded"])
def test_settings_give_what_generate_gives(model, inputs, cheap_drafts):
    plain = stock_greedy(model, PROMPT, 20)
    decoder, unchanged = scripted(model, PROMPT, plain), model.generate(**inputs, max_new_tokens=20)
    for options in [
        {},
        {"eos_token_id": [plain[2], 259]},
        {"eos_token_id": plain[2], "min_new_tokens": 6},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 1},
        {"suppress_tokens": [plain[1]], "forced_eos_token_id": 3},
        {"logits_processor": LogitsProcessorList([no_even_tokens_at_odd_places])},
        {"stopping_criteria": StoppingCriteriaList([lambda ids, _: ids[:, -1] == plain[4]])},
        {"max_new_tokens": None, "max_length": 14},
    ]:
        streamers, given = [Recorder(), Recorder()], {"max_new_tokens": 20, **inputs, **options}
        expected = model.generate(**given, streamer=streamers[0])
        assert torch.equal(
            model.generate(**given, streamer=streamers[1], custom_generate=decoder), expected
        )
        assert streamers[0].calls == streamers[1].calls
        assert not options or not torch.equal(expected, unchanged)


def test_it_takes_fewer_passes():
    model, passes = tiny_model("gpt2"), []
    decoder = scripted(model, PROMPT, stock_greedy(model, PROMPT, 18))
    model.register_forward_hook(lambda *_: passes.append(1))
    model.generate(**ALONE, max_new_tokens=18, custom_generate=decoder)
    assert len(passes) == 2


def test_a_stop_string_inside_a_draft(model):
    model.generation_config.suppress_tokens = [n for n in range(260) if not 64 <= n < 90]  # letters
    plain = stock_greedy(model, PROMPT, 20, no_repeat_ngram_size=1)
    stop = {
        "stop_strings": TOKENIZER.decode(plain[3:5]),
        "tokenizer": TOKENIZER,
        "no_repeat_ngram_size": 1,
    }
    decoder = scripted(model, PROMPT, plain)
    assert stock_greedy(model, PROMPT, 20, **stop, custom_generate=decoder) == plain[:5]
    assert stock_greedy(model, PROMPT, 20, **stop) == plain[:5]


def test_sampling_scores_and_logits_are_generates(model):
    options = {"do_sample": True, "temperature": 0.3, "top_p": 0.9, "max_new_tokens": 15}
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    outputs = []
    for loop in (None, Decoder(model)):
        torch.manual_seed(0)
        outputs.append(model.generate(**ALONE, **options, custom_generate=loop))
    for field in ("sequences", "scores", "logits"):
        torch.testing.assert_close(*(output[field] for output in outputs), atol=1e-3, rtol=0)


def test_several_samples_of_one_prompt_differ(model):
    options = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 8}
    outputs = model.generate(**ALONE, **options, custom_generate=Decoder(model))
    assert len(set(map(tuple, outputs.tolist()))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, r"num_beams \(beam search\)"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"position_ids": torch.arange(1, 12)[None]}, "position_ids"),
        ({"inputs_embeds": torch.zeros(1, 11, 32)}, "inputs_embeds"),
        ({"attention_mask": torch.tensor([[1] * 10 + [0]])}, "pad on the left"),
    ],
)
def test_what_cannot_be_honoured_is_named(model, options, message):
    with pytest.raises(HVDError, match=message):
        model.generate(**{**ALONE, **options}, max_new_tokens=3, custom_generate=Decoder(model))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prefix_allowed_tokens_fn": lambda row, _: [10 + row]}, "PrefixConstrained"),
        ({"logits_processor": [lambda _, scores: scores + 99 * torch.eye(3, 260)]}, "lambda"),
        ({"stopping_criteria": [lambda ids, _: ids.shape[1] >= torch.arange(12, 15)]}, "lambda"),
        ({"eos_token_id": None, "max_time": 99}, "no end token"),
    ],
)
def test_what_may_look_across_a_batch_runs_in_the_stock_loop(model, options, cause):
    given = {**PADDED, **options, "max_new_tokens": 5}
    with pytest.warns(UserWarning, match=cause):
        ours = model.generate(**given, custom_generate=Decoder(model))
    assert torch.equal(ours, model.generate(**given))


def test_weights_that_changed_since_are_refused():
    model = tiny_model()
    decoder = Decoder(model)
    model.lm_head.weight.data[100:] *= -1
    with pytest.raises(HVDError, match="other weights"):
        model.generate(**ALONE, max_new_tokens=3, custom_generate=decoder)


def test_another_models_decoder_is_refused(model):
    decoder = Decoder(tiny_model(model.config.model_type, seed=1))
    with pytest.raises(HVDError, match="another model"):
        model.generate(**ALONE, max_new_tokens=3, custom_generate=decoder)


def test_other_custom_loops_get_what_they_got_before(model):
    Decoder(model)

    def loop(model, input_ids, mine=None, **others):
        return mine, "streamer" in others

    assert model.generate(**ALONE, streamer=Recorder(), mine=1, custom_generate=loop) == (1, False)


def test_only_the_decoders_own_model_is_patched(tmp_path):
    model, twin, name = tiny_model(), tiny_model(), "_extract_generation_mode_kwargs"
    decoder, streamers = Decoder(model), [Recorder(), Recorder()]
    assert name in vars(model)
    assert getattr(twin, name).__func__.__code__.co_filename == utils.__file__
    twin.generate(**ALONE, max_new_tokens=3, streamer=streamers[0], custom_generate=decoder)
    copy.deepcopy(model).generate(**ALONE, max_new_tokens=3, streamer=streamers[1])
    assert streamers[0].calls == streamers[1].calls
    assert b"hvd" not in pickle.dumps(model)
    dropped = weakref.ref(model)
    del model
    assert dropped() is None
