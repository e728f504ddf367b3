import os

# The commands set these before the libraries load, which here is too late.
os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models only lose time to more

import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

from hvd import Predictor
from hvd.allocation.costs import PassCosts
from hvd.base.files import cache_folder
from hvd.engine import runtime
from hvd_train.evaluate import timing
from runs import hvd_train, write_config
from tiny import save_tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """Keeps the tiny models' costs out of the user's folder, and the compiled kernels in it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUMBA_CACHE_DIR", os.environ.get("NUMBA_CACHE_DIR") or str(cache_folder()))
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def quiet_machine():
    """Tests run side by side, and what they find must not hang on that."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "disturbed", lambda runs: [])
        patch.setattr("hvd.allocation.measured_costs._forget", lambda path: None)
        yield


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def finished(tmp_path_factory, model_folder):
    """A whole run on the tiny model. Read only."""
    folder = tmp_path_factory.mktemp("run")
    config, output = write_config(folder, model_folder), folder / "out"
    result = hvd_train(config, output)
    return SimpleNamespace(config=config, output=output, bundle=output / "export", result=result)


@pytest.fixture
def output(finished, tmp_path):
    """A copy of that run, to change."""
    return shutil.copytree(finished.output, tmp_path / "out", symlinks=True)


@pytest.fixture(scope="session")
def trio(tmp_path_factory, finished, model_folder):
    """That run's bundle with a table for sv. Its small models are noisy copies of the target."""
    folder = tmp_path_factory.mktemp("trio")
    for seed, name in enumerate(("drafter", "companion")):
        path = shutil.copytree(model_folder, folder / name) / "model.safetensors"
        torch.manual_seed(seed)
        weights = safetensors.torch.load_file(path)
        noisy = {key: w + 0.005 * torch.randn_like(w) for key, w in weights.items()}
        safetensors.torch.save_file(noisy, path, {"format": "pt"})
    output = shutil.copytree(finished.output, folder / "out", symlinks=True)
    names = [f"export.sv.{name}={folder / name}" for name in ("drafter", "companion")]
    result = hvd_train(finished.config, output, *names)
    return SimpleNamespace(
        output=output, bundle=output / "export", drafter=folder / "drafter", result=result
    )


@pytest.fixture(scope="session")
def predictor(trio):
    return Predictor.load(trio.bundle)


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Costs as on a GPU, so that what is drafted does not hang on this machine's timing."""
    monkeypatch.setattr(runtime, "pass_costs", lambda model: PassCosts.linear(0.005))
