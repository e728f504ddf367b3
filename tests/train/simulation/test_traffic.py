import numpy as np
import pytest

from hvd.allocation.costs import PassCosts
from hvd.base.settings import CacheSettings
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import make_policy
from hvd_train.common.corpus import PromptRow, Trace
from hvd_train.simulation.cycles import Simulator
from hvd_train.simulation.drafts import NO_FALLBACK
from hvd_train.simulation.intervals import ratio
from hvd_train.simulation.loops import ends_in_loop
from hvd_train.simulation.traffic import Traffic

TEXT = range(100, 140)


def call(session, split, time, output=TEXT):
    prompt = np.array([1], np.int32)
    row = PromptRow(session, "w", split, session, session, 0, time, 0, prompt, prompt[:0])
    return Trace(row, np.array(output, np.int32), False)


def steps(*calls):
    traffic = Traffic.of(calls, lambda it: it.request.split == "test", remembers=True)
    cache = SuffixCache(CacheSettings(), [it.output for it in traffic.earlier])
    server = Simulator(
        cache, WarmCache.empty(256), PassCosts.linear(0), NO_FALLBACK, served_tokens=32
    )
    return [it.cycles for it in server.run({0: make_policy("suffix", None)}, traffic)[0]]


def test_a_cache_holds_only_what_came_before():
    assert steps(call("a", "test", 5), call("b", "train", 9)) == [len(TEXT)]
    [after] = steps(call("a", "test", 5), call("b", "train", 1))
    assert after < len(TEXT) / 4
    assert steps(call("b", "test", 9), call("a", "test", 5)) == [len(TEXT), after]
    other = call("c", "test", 0, range(200, 210))
    assert steps(call("a", "test", 5), call("b", "train", 1), other) == [10, after]


def test_intervals_hold_the_truth_nine_times_in_ten():
    """Calls of one session are alike, so an interval over calls would be far too narrow."""
    rng, held, sessions = np.random.default_rng(0), [], np.repeat(np.arange(8), 20).astype(str)
    for _ in range(1000):
        tokens = np.repeat(rng.uniform(1, 5, 8), 20)
        found = ratio("x", tokens, np.ones(len(tokens)), sessions)
        held.append(found["x_low"] <= 3 <= found["x_high"])
    assert np.mean(held) == pytest.approx(0.9, abs=0.03)


def test_one_call_has_no_interval():
    assert ratio("x", [6], [2], ["a"]) == {"x": 3, "x_low": None, "x_high": None}


@pytest.mark.parametrize(
    ("output", "loops"),
    [
        ([5, 6, *[7] * 30], True),
        ([5, *[*range(10, 20)] * 4, 0], True),
        ([*range(10, 40)] * 2, False),
        ([*[7] * 40, *range(10, 20)], False),
        ([7] * 10, False),
        ([7], False),
    ],
)
def test_loops_are_told_from_other_repetition(output, loops):
    assert ends_in_loop(output) == loops
