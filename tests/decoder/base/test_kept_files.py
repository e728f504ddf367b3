"""What HVD keeps between runs is checked, and made again where it can be."""

import numpy as np
import pytest

from hvd import HVDError
from hvd.allocation import measured_costs
from hvd.allocation.costs import PassCosts
from hvd.base import jit
from hvd.bundle.warm_cache import WarmCache, load_cache, save_cache
from hvd.cache.successors import Successors
from runs import flip_bit


def double(number):
    return 2 * number


def is_loaded(number):
    """Whether a new process would find the kernel for this argument compiled."""
    kernel = jit.kernel(double)
    assert kernel(number) == 2 * number
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda it: it.write_bytes(b""), lambda it: flip_bit(it, it.stat().st_size // 2)]
)
def test_a_damaged_kernel_is_compiled_again(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr(jit, "_ROOT", tmp_path)
    assert [is_loaded(3), is_loaded(3)] == [False, True]
    damage(next(tmp_path.rglob(f"*.{suffix}")))
    assert [is_loaded(3), is_loaded(3)] == [False, True]


def test_a_kernel_of_another_signature_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "_ROOT", tmp_path)
    assert [is_loaded(3), is_loaded(0.25)] == [False, False]
    of_integers, of_floats = sorted(tmp_path.rglob("*.nbc"))
    of_floats.write_bytes(of_integers.read_bytes())
    assert not is_loaded(0.25)


def test_kernels_need_no_writable_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # this blocks even root
    monkeypatch.setattr(jit, "_ROOT", tmp_path / "file")
    assert [is_loaded(3), is_loaded(3)] == [False, False]


def test_costs_with_a_changed_digit_are_measured_again(tmp_path, monkeypatch):
    path, costs = tmp_path / "costs.json", PassCosts(tokens=[1, 2], costs=[1, 1.75])
    monkeypatch.setattr(measured_costs, "_kept_path", lambda model: path)
    monkeypatch.setattr(measured_costs, "measure_costs", lambda model: costs)
    measured_costs.pass_costs(None)
    flip_bit(path, path.read_bytes().index(b"75"))
    assert measured_costs.pass_costs(None).costs == costs.costs


@pytest.mark.parametrize("part", ["output_tokens", "calibration"])
def test_a_saved_cache_with_a_flipped_bit_is_refused(tmp_path, part):
    cache = WarmCache([np.int32([4, 5, 6])], Successors.empty(10), np.float64([[0.3, 0.7]]))
    save_cache(path := tmp_path / "cache", cache, 10, None)
    assert load_cache(path, 10, None).outputs[0].tolist() == [4, 5, 6]
    flip_bit(path, path.read_bytes().index(cache.arrays()[part].tobytes()))
    with pytest.raises(HVDError, match="checksum"):
        load_cache(path, 10, None)
