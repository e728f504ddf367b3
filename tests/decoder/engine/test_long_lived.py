"""Threads, tenants, saved caches and bounded memory."""

import gc
import multiprocessing
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from hvd import Decoder, HVDError
from hvd.base.settings import CacheSettings
from hvd.cache.automaton import TOKENS
from tiny import native_model, stock_greedy, tiny_model, tiny_tokenizer

PROMPT = [3, 1, 4]


def cycles(decoder):
    return decoder.generate(PROMPT, 40).stats.cycles


def test_threads_can_share_a_decoder_and_its_forks():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    decoder = Decoder(model, tokenizer)
    ways = [
        lambda prompt: decoder.generate(prompt, 20).text,
        lambda prompt: "".join(decoder.stream(prompt, 20)),
        lambda prompt: decoder.generate_batch([prompt, [7]], 20)[0].text,
        lambda prompt: decoder.clear_cache() or "".join(decoder.fork().stream(prompt, 20)),
    ]
    prompts = [[first, 2, 3] for first in range(16)]
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda prompt: ways[prompt[0] % 4](prompt), prompts))
    expected = [stock_greedy(model, prompt, 20) for prompt in prompts]
    assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("method", ["suffix", "drafter", "hvd_tree"])
def test_a_request_speeds_up_only_its_own_tenants_later_ones(
    method, predictor, tmp_path, cheap_drafts
):
    model = tiny_model(seed=5)
    decoder = Decoder(model, predictor=predictor, method=method)
    first = cycles(decoder)
    decoder.save_cache(tmp_path / "cache")
    second = cycles(decoder)
    assert second < first
    assert cycles(decoder.fork()) == first
    decoder.clear_cache()
    assert cycles(decoder) == first

    restored = Decoder(model, predictor=predictor, method=method)
    restored.load_cache(tmp_path / "cache")
    assert cycles(restored) == second

    forgetful = Decoder(model, predictor=predictor, method=method, remember=False)
    assert cycles(forgetful) == cycles(forgetful) > second
    assert not forgetful._runtime.prefix_cache.size


def test_an_empty_cache_is_saved_and_loaded(tmp_path):
    decoder = Decoder(tiny_model())
    decoder.save_cache(tmp_path / "new" / "cache")
    first = cycles(decoder)
    decoder.load_cache(tmp_path / "new" / "cache")
    assert cycles(decoder) == first


def test_a_bad_cache_file_is_named_and_changes_nothing(tmp_path):
    decoder, path = Decoder(tiny_model(), tiny_tokenizer()), tmp_path / "cache"
    cycles(decoder)
    decoder.save_cache(path)
    arrays, whole = safetensors.numpy.load_file(path), path.read_bytes()
    labels = {"hvd.format": "cache", "hvd.format_version": "1"}
    for data, message in [
        (whole[:-9], "Cannot read"),
        (safetensors.numpy.save(arrays | {"output_tokens": np.int32([[9]])}, labels), "rank 1"),
        (safetensors.numpy.save(arrays), "not a saved cache"),
        (safetensors.numpy.save(arrays, labels | {"hvd.format_version": "3"}), "upgrade hvd"),
        (safetensors.numpy.save(arrays, labels | {"tokenizer": "other"}), "another tokenizer"),
        (safetensors.numpy.save(arrays | {"output_tokens": np.int32([999])}, labels), "outside"),
    ]:
        path.write_bytes(data)
        with pytest.raises(HVDError, match=message):
            decoder.load_cache(path)
    with pytest.raises(HVDError, match="Cannot read"):
        decoder.load_cache(tmp_path / "missing")
    for place in (tmp_path, ".", None):
        with pytest.raises(HVDError, match="Cannot save"):
            decoder.save_cache(place)
    assert len(decoder._tenant.cache.outputs) == 1


@pytest.mark.long
def test_memory_is_flat_over_5000_requests(predictor):
    model, rng = native_model(num_hidden_layers=1), random.Random(0)
    decoder = Decoder(model, tiny_tokenizer(), predictor=predictor, method="hvd_tree")
    decoder._runtime.cache_settings = CacheSettings(max_tokens=500)
    decoder.clear_cache()

    def serve(requests):
        for _ in range(requests // 10):
            prompts = [rng.choices(range(60, 90), k=rng.randint(1, 20)) for _ in range(10)]
            decoder.generate(prompts[0], 3)
            next(decoder.stream(prompts[1], 3), None)
            decoder.generate_batch(prompts[2:], 3, batch_size=4)
        gc.collect()
        # Resident memory would move by megabytes with the allocator's mood.
        return len(gc.get_objects()), tracemalloc.get_traced_memory()[0]

    serve(100)
    tracemalloc.start()
    try:
        objects, allocated = serve(500)
        later_objects, later_allocated = serve(5000)
    finally:
        tracemalloc.stop()
    assert later_objects - objects < 500
    assert later_allocated - allocated < 100_000
    cache = decoder._tenant.cache
    assert cache.index.automaton.sizes[TOKENS] == sum(map(len, cache.outputs)) <= 500


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_process_forked_in_the_middle_of_a_request_generates():
    model, inside, forked = tiny_model(), threading.Event(), threading.Event()
    decoder, expected = Decoder(model), stock_greedy(model, [1, 2], 6)

    def wait(ids, scores):
        inside.set()
        forked.wait()
        return scores

    def generate():
        assert decoder.generate([1, 2], 6).token_ids == expected

    options = {"logits_processor": [wait], "custom_generate": decoder}
    busy = threading.Thread(target=lambda: stock_greedy(model, [3, 4], 6, **options))
    child = multiprocessing.get_context("fork").Process(target=generate)
    busy.start()
    inside.wait()
    child.start()
    forked.set()
    busy.join()
    child.join(120)  # only so that a hang ends the test
    child.kill()
    assert child.exitcode == 0
