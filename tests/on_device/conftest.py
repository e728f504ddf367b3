"""These run in a process of their own, which tests/test_on_device.py starts."""

import gc

import pytest
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

import pretend_device
from hvd_train.training import trainer

DEVICE = pretend_device.install()


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


@pytest.fixture(scope="session")
def device():
    def placement(name):
        assert name == pretend_device.NAME
        return {"accelerator": Accelerator(), "strategy": SingleDeviceStrategy(DEVICE)}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "_placement", placement)
        yield DEVICE


@pytest.fixture
def state(device, monkeypatch):
    """The device's counters, with nothing of earlier tests in the peak."""
    gc.collect()
    for name in ("capacity", "backing"):
        monkeypatch.setattr(pretend_device.state, name, getattr(pretend_device.state, name))
    pretend_device.state.peak = pretend_device.state.used
    return pretend_device.state
