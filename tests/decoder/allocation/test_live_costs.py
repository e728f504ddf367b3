import numpy as np
import pytest

from hvd import Decoder
from hvd.allocation import measured_costs
from hvd.allocation.costs import PassCosts
from hvd.allocation.live_costs import LiveCosts
from hvd.allocation.measured_costs import _forget
from hvd.base.files import cache_folder
from tiny import tiny_model

TOKENS = [1, 3, 4, 5, 6, 8, 9, 12, 16, 17, 24, 40, 64]
QUIET = PassCosts(TOKENS, [max(20, 8 + 2 * count) for count in TOKENS])


def speed(costs, passes, slowdown=1):
    """Each draft is cut as `costs` advise, and runs at the quiet machine's, with noise."""
    random, gained, spent = np.random.default_rng(0), 0, 0
    for _ in range(passes):
        expected = np.cumsum(random.uniform(0.3, 0.98) ** np.arange(64))
        size = 1 + int((expected / costs.at(0)).argmax())
        seconds = slowdown * QUIET.of_pass(size)
        costs.record(size, 0, 0, seconds * random.lognormal(0, 0.05))
        gained, spent = gained + expected[size - 1], spent + seconds
    return gained / spent


@pytest.mark.parametrize("stalled_from", [3, 5, 9])
def test_costs_from_a_busy_machine_recover_and_are_not_kept(stalled_from):
    stale = []
    busy = PassCosts(TOKENS, QUIET.costs * np.where(np.array(TOKENS) < stalled_from, 1.2, 2.5))
    live = LiveCosts(busy, lambda: stale.append(True))
    assert speed(busy, 1000) < 0.97 * speed(QUIET, 1000)
    speed(live, 200)
    assert speed(live, 1000) > 0.98 * speed(QUIET, 1000)
    assert stale


@pytest.mark.parametrize("slowdown", [1, 2])
def test_right_costs_stay_right_and_are_kept(slowdown):
    live = LiveCosts(QUIET, lambda: pytest.fail("They are not stale."))
    assert speed(live, 1000, slowdown) > 0.995 * speed(QUIET, 1000, slowdown)
    assert live.of_pass(4) == pytest.approx(slowdown * QUIET.of_pass(4), rel=0.03)


def test_a_decoder_corrects_its_costs_and_drops_their_file(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr("hvd.allocation.measured_costs._forget", _forget)  # as in the product
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    hours = PassCosts(TOKENS, [3600 * count for count in TOKENS])
    monkeypatch.setattr(measured_costs, "measure_costs", lambda model: hours)
    decoder = Decoder(tiny_model(), predictor=predictor, method="hvd_tree")
    (kept,) = (cache_folder() / "costs").iterdir()
    decoder.generate([1, 2, 3], 60)
    assert decoder._runtime.costs.of_pass(1) < 60
    assert not kept.exists()
