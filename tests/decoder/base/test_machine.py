import warnings

import pytest
import torch

from hvd import HVDError
from hvd.base.machine import pick_device
from runs import error_of, hvd_train, sentences, write_config, write_jsonl


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Which torch does not see."""
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    return program


def test_auto_does_not_fall_to_the_cpu_beside_a_card(card, monkeypatch):
    with pytest.raises(HVDError, match=r"NVIDIA card.* built without CUDA"):
        pick_device()
    assert pick_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device().type == "cpu"


def test_an_old_driver_is_named_and_a_driver_without_a_card_is_no_fault(card, monkeypatch):
    card.write_text("#!/bin/sh\necho 'No devices were found'; exit 6\n")
    assert pick_device().type == "cpu"
    too_old = "CUDA initialization: The NVIDIA driver is too old (found version 12040). Please see"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(too_old, stacklevel=1))
    with pytest.raises(HVDError, match=r"too old \(found version 12040\)\); update the driver"):
        pick_device()


def test_only_a_run_of_the_model_needs_the_card(card, tmp_path, model_folder):
    rows = [{"prompt": text, "completion": text} for text in sentences(30)]
    config = write_config(tmp_path, model_folder, write_jsonl(tmp_path / "log.jsonl", rows))
    run = config, tmp_path / "out", "target.device=auto", "--stage", "traces"
    assert "NVIDIA card" in error_of(hvd_train(*run, succeeds=False))
    hvd_train(*run, "traces.source=logged")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["target.device=cpu"], "no CUDA device to check"),
        (["target.dtype=int8"], "Unknown dtype"),
        (["train.epochs=1"], "no use for train.epochs"),
        (["--dry-run"], "takes only"),
    ],
)
def test_the_gpu_check_says_what_it_cannot_use(tmp_path, options, message):
    result = hvd_train(None, tmp_path / "out", "--check-gpu", *options, succeeds=False)
    assert message in error_of(result)
    assert not (tmp_path / "out").exists()
