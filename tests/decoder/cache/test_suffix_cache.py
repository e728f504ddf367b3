import random
from contextlib import contextmanager

import numpy as np
import pytest

from hvd.base.settings import CacheSettings
from hvd.cache.features import FEATURE_NAMES
from hvd.cache.suffix_cache import IndexedPrefix, SuffixCache
from naive_cache import CLASSES, NaiveCache, repetitive


def named(features):
    return dict(zip(FEATURE_NAMES, features.tolist(), strict=True))


@contextmanager
def request(cache, prompt):
    lookup = cache.open(prompt)
    yield lookup
    cache.close(lookup)


def replayed(cache, prompt, output, prefix=None):
    with cache.trial(prompt, prefix=prefix) as lookup:
        return lookup.replay(np.array(output, np.int32), CLASSES)


@pytest.mark.parametrize("seed", range(40))
def test_equals_the_naive_cache_through_evictions(seed):
    rng = random.Random(seed)
    settings = CacheSettings(
        max_depth=rng.choice([2, 5, 12, 64]),
        max_draft_tokens=rng.choice([3, 64, 64]),
        factor=rng.choice([0.5, 1, 1, 4]),
        offset=rng.choice([-1, 0, 0, 3]),
        min_probability=rng.choice([0, 0.1, 0.1, 0.4]),
        max_tokens=rng.choice([0, 40, 90]),
    )
    alphabet = rng.choice([1, 2, 3, 8])
    cache, naive, seen = SuffixCache(settings), NaiveCache(settings), []
    for _ in range(8):
        prompt = repetitive(rng, rng.randint(1, 70), alphabet, seen)
        output = repetitive(rng, rng.randint(15, 30), alphabet, seen + prompt)
        seen += output
        remember = rng.random() < 0.8
        with request(cache, prompt) if remember else cache.trial(prompt) as lookup:
            while (done := len(lookup.output)) < len(output):
                match = lookup.state["draft"]["match_length"][0]
                assert (lookup.score, lookup.draft, match) == naive.look_up(prompt, output[:done])
                lookup.extend(output[done : done + rng.randint(1, 6)])
        if remember:
            naive.finish(output)
        assert [stored.tolist() for stored in cache.outputs] == naive.outputs


@pytest.mark.parametrize("seed", range(10))
def test_requests_that_overlap_index_what_they_would_in_turn(seed):
    rng, settings = random.Random(seed), CacheSettings(max_depth=8, max_tokens=[50, 999][seed % 2])
    outputs, cache = [repetitive(rng, 20, 3) for _ in range(4)], SuffixCache(settings)
    lookups = [cache.open([9]) for _ in outputs]
    for position in range(20):
        for lookup, output in zip(lookups, outputs, strict=True):
            lookup.extend(output[position : position + 1])
    for lookup in lookups:
        cache.close(lookup)
    in_turn, probe = SuffixCache(settings, cache.outputs), outputs[-1]
    column = FEATURE_NAMES.index("longest_match")  # drafts may break ties otherwise
    ours, theirs = (replayed(each, [9], probe)[0][:, column] for each in (cache, in_turn))
    np.testing.assert_equal(ours, theirs)
    assert ours.max() == 7


def test_a_copy_is_drafted_as_far_as_it_has_matched():
    with SuffixCache(CacheSettings()).trial([*range(40), 0, 1, 2, 3]) as lookup:
        assert lookup.draft == [4, 5, 6, 7]
        assert lookup.score == 4 * 0.5  # the context's own end counts as an occurrence


def test_the_global_index_holds_outputs_and_not_prompts():
    cache = SuffixCache(CacheSettings())
    with request(cache, [1, 2, 3]) as lookup:
        lookup.extend([7, 8, 9])
    with request(cache, [1, 2]) as lookup:
        assert lookup.draft == []
    with request(cache, [7, 8]) as lookup:
        assert lookup.draft == [9]


def test_memory_stays_bounded():
    rng = random.Random(0)
    cache = SuffixCache(CacheSettings(max_tokens=2000))
    for _ in range(300):
        with request(cache, [1]) as lookup:
            lookup.extend(repetitive(rng, 100, 50))
        assert sum(map(len, cache.outputs)) <= 2000
        assert sum(part.nbytes for part in cache.index.automaton) < 300 * 2000


def test_a_forgotten_request_leaves_no_trace_even_if_the_index_had_to_grow():
    rng = random.Random(1)
    warm = [repetitive(rng, 50, 4) for _ in range(5)]
    used, untouched = SuffixCache(CacheSettings(), warm), SuffixCache(CacheSettings(), warm)
    replayed(used, [1], repetitive(rng, 5000, 4))
    output = repetitive(rng, 200, 4)
    np.testing.assert_equal(replayed(used, [2], output), replayed(untouched, [2], output))


@pytest.mark.parametrize("seed", range(10))
def test_features_at_a_position_ignore_all_tokens_from_there_on(seed):
    rng = random.Random(seed)
    cache = SuffixCache(CacheSettings(), [repetitive(rng, 60, 6) for _ in range(4)])
    prompt = repetitive(rng, 50, 6)
    output = repetitive(rng, 80, 6, prompt)
    features, accepted = replayed(cache, prompt, output)
    assert accepted.max() > 2
    for position in range(len(output)):
        other_future = [7] * rng.randint(1, 120)
        changed, _ = replayed(cache, prompt, output[:position] + other_future)
        np.testing.assert_equal(changed[: position + 1], features[: position + 1])


def test_labels_and_features_of_a_worked_example():
    prompt, output = [4, 2, 0, 3, 1, 6, 7, 4, 2, 0], [3, 1, 5, 4]
    features, accepted = replayed(SuffixCache(CacheSettings()), prompt, output)
    assert accepted.tolist() == [2, 1, 0, 0]
    first, third, last = named(features[0]), named(features[2]), named(features[3])
    assert (first["match_length"], first["draft_length"], first["from_request"]) == (3, 3, 1)
    assert (first["first_delimiter"], first["first_line_break"]) == (1, 0)
    assert first["share_line_break"] == pytest.approx(1 / 3)
    assert (third["open_accepted"], third["last_accepted"], third["hit_streak"]) == (2, 0, 2)
    assert (last["open_accepted"], last["last_accepted"], last["hit_streak"]) == (0, 2, 0)
    assert (last["prompt_length"], last["generated_length"]) == (10, 3)


def test_a_shared_prefix_gives_what_indexing_the_whole_prompt_gives():
    rng = random.Random(2)
    cache, prefix = SuffixCache(CacheSettings()), IndexedPrefix(CacheSettings(), 1)
    prompt = []
    for _ in range(6):
        prompt += repetitive(rng, 300, 5, prompt)
        prefix.extend(prompt[prefix.length : -10])
        output = repetitive(rng, 60, 5, prompt)
        np.testing.assert_equal(
            replayed(cache, prompt, output, prefix), replayed(cache, prompt, output)
        )


def test_a_gradual_eviction_does_little_at_a_time_and_ends_in_the_same_index(monkeypatch):
    rng, settings = random.Random(3), CacheSettings(max_tokens=40_000)
    warm = [repetitive(rng, 2000, 50) for _ in range(20)]
    gradual, at_once = SuffixCache(settings, warm, is_gradual=True), SuffixCache(settings, warm)
    added, add, outputs = [], gradual._add, [repetitive(rng, 100, 50) for _ in range(40)]
    monkeypatch.setattr(gradual, "_add", lambda *given: added.append(len(given[1])) or add(*given))
    for step, output in enumerate(outputs):
        added.clear()
        for cache in (gradual, at_once):
            with request(cache, [1]) as lookup:
                lookup.extend(output)
            cache.rebuild_some(len(output))
        assert sum(added) <= 512 * (2 if step == 0 else 1) + 4 * len(output)
        assert sum(map(len, gradual.outputs)) <= 40_000
        assert (gradual._next is not None) == (step < 33)
    probe = [*warm[0][:99], *warm[-1], *outputs[5], *outputs[-1]]
    np.testing.assert_equal(replayed(gradual, [1], probe), replayed(at_once, [1], probe))


def test_the_features_say_how_far_each_index_agrees_with_the_draft():
    cache = SuffixCache(CacheSettings(), [[1, 2, 3, 4, 5, 0], [3, 4, 5, 7]])
    with cache.trial([1, 2, 3, 4, 5, 6, 7, 7, 0, 1, 2, 3, 4]) as lookup:
        assert lookup.draft == [5, 6, 7, 7]
        row = dict(zip(FEATURE_NAMES, lookup.replay(np.int32([5]), CLASSES)[0][0], strict=True))
    assert (row["request_agrees"], row["global_agrees"], row["copy_agrees"]) == (4, 1, 4)
    assert (row["request_chance_1"], row["request_chance_3"]) == pytest.approx((40, 40 / 1.5**2))
    assert (row["global_chance_1"], row["global_chance_3"]) == pytest.approx((100 / 1.5, 0))
    assert row["global_mean_pair_share"] == pytest.approx(100 * (2 / 3) / 6)
