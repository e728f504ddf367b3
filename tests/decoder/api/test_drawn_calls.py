"""A seeded property test: any series of calls on a decoder gives what `generate` gives."""

import random
from functools import partial
from itertools import islice

import pytest
import torch

from hvd import Decoder
from hvd.base.settings import METHODS
from hvd.engine.loop import Engine
from hvd.requests.request import Request
from tiny import RECURRENT, SHARING, native_model, stock_greedy, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
LETTERS = TOKENIZER.encode("abcdé ")
LONGEST = 20
MODELS = {
    "lean": tiny_model,
    "native": native_model,
    "positions": partial(tiny_model, "gpt2"),
    "window": partial(tiny_model, "mistral", sliding_window=5),
    "shared keys": partial(tiny_model, "gemma4_text", **SHARING),
    "chains": partial(tiny_model, "bloom", attention="eager"),
    "recurrent": partial(tiny_model, "qwen3_5_text", **RECURRENT),
    "no drafts": partial(tiny_model, "doge", keep_window_size=8),
}


class Calls:
    """Each method makes one kind of call, with drawn arguments, and checks its outcome."""

    def __init__(self, rng, model, decoder):
        self.rng, self.model, self.decoder, self.paused = rng, model, decoder, []
        self.prompts = [rng.choices(LETTERS, k=rng.choice([1, 3, 9, 25])) for _ in range(3)]
        self.sampling = {"temperature": 0.2, "top_k": 3} if rng.random() < 0.3 else {}
        self.known = {}

    def stock(self, prompt, seed=0):
        key = (*prompt, seed if self.sampling else 0)
        if key not in self.known:
            torch.manual_seed(seed)
            options = {"do_sample": bool(self.sampling), **self.sampling}
            self.known[key] = stock_greedy(self.model, prompt, LONGEST, **options)
        return self.known[key]

    def draw(self):
        prompt = self.rng.choice(self.prompts)
        text, start = TOKENIZER.decode(self.stock(prompt)), self.rng.randrange(LONGEST)
        stops = [text[start : start + self.rng.randint(1, 4)], "ba", "cé"]
        stops = [
            stop for stop in stops if stop and "\ufffd" not in stop and self.rng.random() < 0.5
        ]
        return prompt, self.rng.randint(1, LONGEST), {"stop": stops, "seed": 0, **self.sampling}

    def expected(self, prompt, limit, stops, seed=0):
        tokens = self.stock(prompt, seed)[:limit]
        for end in range(1, len(tokens) + 1):
            text = TOKENIZER.decode(tokens[:end], skip_special_tokens=True)
            if found := [text.index(stop) for stop in stops if stop in text]:
                return tokens[:end], text[: min(found)], "stop"
        has_ended = tokens[-1] == self.model.generation_config.eos_token_id
        return tokens, text, "stop" if has_ended else "length"

    def generate(self):
        prompt, limit, options = self.draw()
        result = self.decoder.generate(prompt, limit, **options)
        assert outcome(result) == self.expected(prompt, limit, options["stop"])

    def batch(self):
        _, limit, options = self.draw()
        prompts, size = self.rng.choices(self.prompts, k=4), self.rng.randint(1, 5)
        results = self.decoder.generate_batch(prompts, limit, batch_size=size, **options)
        assert [outcome(result) for result in results] == [
            self.expected(prompt, limit, options["stop"], n) for n, prompt in enumerate(prompts)
        ]

    def stream(self):
        """It stops reading at some point, and either drops the stream or finishes it later."""
        prompt, limit, options = self.draw()
        stream = self.decoder.stream(prompt, limit, **options)
        read = "".join(islice(stream, self.rng.randint(1, 6)))
        _, text, _ = self.expected(prompt, limit, options["stop"])
        assert text.startswith(read)
        if self.rng.random() < 0.7:
            self.paused.append((stream, text[len(read) :]))

    def abort(self):
        decoder, prompts = self.decoder, self.rng.choices(self.prompts, k=4)
        rules_for = decoder._runtime.model.rules_for
        requests = [Request(list(prompt), rules_for(prompt, 12)) for prompt in prompts]
        engine = Engine(decoder._runtime, decoder._policy, decoder._tenant, self.rng.randint(1, 3))
        engine.add(*requests)
        for request in self.rng.sample(requests, 2):
            for _ in range(self.rng.randint(0, 3)):
                engine.step()
            engine.abort(request)
        while engine.step():
            pass
        assert sum(bool(request.finish_reason) for request in requests) >= 2
        for prompt, request in zip(prompts, requests, strict=True):
            greedy = stock_greedy(self.model, prompt, 12) if self.sampling else self.stock(prompt)
            assert request.output == greedy[: 12 if request.finish_reason else len(request.output)]

    def drop_in(self):
        prompt, limit, _ = self.draw()
        expected, options = self.stock(prompt)[:limit], {"custom_generate": self.decoder}
        options |= {"do_sample": bool(self.sampling), **self.sampling}
        torch.manual_seed(0)
        assert stock_greedy(self.model, prompt, limit, **options) == expected


def outcome(result):
    return result.token_ids, result.text, result.finish_reason


@pytest.mark.filterwarnings("ignore:Doge")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", MODELS)
def test_drawn_calls_equal_generate(name, seed, predictor, cheap_drafts):
    rng = random.Random(f"{name} {seed}")
    model = MODELS[name](seed=seed)
    settings = model.generation_config
    settings.suppress_tokens = sorted(set(range(260)) - set(LETTERS))  # so that stops are met
    settings.eos_token_id = rng.choice([None, LETTERS[3]])
    settings.min_new_tokens = rng.choice([None, 8])
    settings.repetition_penalty = rng.choice([None, 1.3])
    settings.no_repeat_ngram_size = rng.choice([None, 4])
    decoder = Decoder(model, TOKENIZER, predictor=predictor, method=rng.choice(METHODS))
    calls = Calls(rng, model, decoder)
    kinds = [calls.generate, calls.batch, calls.stream, calls.stream, calls.abort, calls.drop_in]
    for call in rng.sample(kinds, len(kinds)):
        call()
    for stream, rest in calls.paused:
        assert "".join(stream) == rest
