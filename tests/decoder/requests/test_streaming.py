"""Stop strings, streams and tools, on a model that recites a given text."""

import json
import re

import pytest
import torch

from hvd import Decoder, HVDError
from runs import hvd
from scripted import scripted
from tiny import VOCABULARY, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXT = "né 日本語 🙂 <b>END</b> and on<start>x"
PROMPT, SCRIPT = TOKENIZER.encode("Hi"), TOKENIZER.encode(TEXT)
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]


@pytest.fixture(scope="module")
def reciter():
    """Its position table alone picks each token."""
    model = tiny_model("gpt2", hidden_size=VOCABULARY, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight.copy_(torch.eye(VOCABULARY))
        for position, token in enumerate(SCRIPT, len(PROMPT) - 1):
            model.transformer.wpe.weight[position, token] = 1e4
    return model


@pytest.fixture(params=["drafted", "token by token"])
def decoder(request, reciter):
    return scripted(reciter, PROMPT, SCRIPT if request.param == "drafted" else [], TOKENIZER)


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        (None, "né 日本語 🙂 <b>END</b> and onx", len(SCRIPT)),
        ("END", "né 日本語 🙂 <b>", 25),
        (["</b>", "本語"], "né 日", 13),
        (["ND", ">END"], "né 日本語 🙂 <b", 25),
        (["ENDING", "x!"], "né 日本語 🙂 <b>END</b> and onx", len(SCRIPT)),
        ("n", "", 1),
        ("<start>", "né 日本語 🙂 <b>END</b> and on", len(SCRIPT) - 1),
    ],
)
def test_text_ends_before_a_stop_string_and_streams_in_whole_characters(
    decoder, stop, text, tokens
):
    result = decoder.generate("Hi", len(SCRIPT), stop=stop)
    assert (result.text, result.token_ids) == (text, SCRIPT[:tokens])
    assert result.finish_reason == ("length" if tokens == len(SCRIPT) else "stop")
    pieces = list(decoder.stream("Hi", len(SCRIPT), stop=stop))
    assert "".join(pieces) == text
    assert all(len(piece) == 1 for piece in pieces)


def test_a_stop_string_on_the_last_token_is_a_stop(decoder):
    assert decoder.generate("Hi", 25, stop="END").finish_reason == "stop"


def test_a_limit_inside_a_character_streams_what_generate_returns(decoder):
    assert "".join(decoder.stream("Hi", 6)) == decoder.generate("Hi", 6).text == "né \ufffd"


def test_the_generation_configs_stop_strings_count(decoder, reciter, monkeypatch):
    monkeypatch.setattr(reciter.generation_config, "stop_strings", ["END"])
    assert decoder.generate("Hi", 40).token_ids == SCRIPT[:25]


def test_text_comes_before_the_request_ends_and_names_its_source(reciter):
    decoder, passes = scripted(reciter, PROMPT, SCRIPT[:3], TOKENIZER), []
    with reciter.register_forward_hook(lambda *_: passes.append(1)):
        stream = decoder.stream("Hi", 30)
        pieces = [next(stream) for _ in range(3)]
    assert [(piece, piece.source) for piece in pieces] == [
        ("n", "drafter"),
        ("é", "drafter"),
        (" ", "none"),
    ]
    assert len(passes) == 1


def test_streams_may_overlap_and_be_abandoned():
    decoder = Decoder(tiny_model(initializer_range=0.05), TOKENIZER)
    expected = [decoder.fork().generate(prompt, 60).text for prompt in ("ab", "cd")]
    paused, dropped = decoder.stream("ab", 60), decoder.stream("ef", 60)
    first = next(paused)
    next(dropped)
    del dropped
    assert decoder.generate("cd", 60).text == expected[1]
    assert first + "".join(paused) == expected[0]
    assert len(decoder._tenant.cache.outputs) == 3  # so all that is indexed can be evicted
    decoder.generate("cd", 1)
    assert not decoder._lock._abandoned


def test_a_bad_stream_fails_before_it_is_read():
    with pytest.raises(HVDError, match="no tokenizer"):
        Decoder(tiny_model()).stream([1, 2])


def test_tools_as_a_list_or_as_json_reach_the_prompt():
    decoder, messages = Decoder(tiny_model(), TOKENIZER), [{"role": "user", "content": "Hi"}]
    listed, written, without = (
        decoder.generate(messages, 12, tools=tools).token_ids
        for tools in (TOOLS, json.dumps(TOOLS), None)
    )
    assert listed == written != without
    with pytest.raises(HVDError, match="chat messages"):
        decoder.generate("Hi", tools=TOOLS)


def test_the_command_samples_stops_and_colours(finished):
    command = ["generate", "--bundle", finished.bundle, "--method", "suffix", "red cat"]
    plain, coloured = hvd(*command).stdout, hvd(*command, "--colour").stdout
    assert "\x1b[32m" in coloured
    assert re.sub("\x1b\\[\\d+m", "", coloured) == plain
    sampled = [hvd(*command, "--temperature", 1, "--seed", 3).stdout for _ in range(2)]
    assert sampled[0] == sampled[1] != plain
    letter = next(letter for letter in sampled[0][5:] if letter.isascii() and letter.isalpha())
    stopped = hvd(*command, "--temperature", 1, "--seed", 3, "--stop", letter).stdout
    assert stopped == (sampled[0].partition(letter)[0] + "\n").replace("\r\n", "\n")
