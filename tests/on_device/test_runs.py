import json
import subprocess
import sys
from pathlib import Path

import pytest

from hvd.allocation import measured_costs
from hvd.base.settings import METHODS
from hvd.targets.lean import attention
from hvd_train.gpu_check import bench, run
from hvd_train.gpu_check.models import Shape
from runs import error_of, hvd_train, metrics_of, sentences, write_config, write_jsonl
from tiny import save_tiny

ROOT = Path(__file__).parents[2]
TINY = Shape("tiny", 32, 64, 2, 2, 1, 16, 260, contexts=[100], prompts=[24], output=4, trace=300)
BARE_MACHINE = f"""
import runpy, sys
for name in "pydantic pydantic_core polars datasets dvc wandb psutil scipy chardet".split():
    sys.modules[name] = None
import pretend_device
from hvd_train.gpu_check import bench, run
from hvd_train.gpu_check.models import Shape
pretend_device.install()
pretend_device.state.capacity, bench._ROUNDS, run.SHAPES[:] = 2**23, 1, [{TINY!r}]
runpy.run_module("hvd_train.gpu_check", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(measured_costs, "_MOST_ROUNDS", 2)
    monkeypatch.setattr(bench, "_ROUNDS", 1)


def test_every_stage_and_every_method(device, tmp_path):
    model = save_tiny(tmp_path / "model", max_position_embeddings=512)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": text} for text in sentences(24)])
    options = [
        *("target.device=pretend", "traces.max_new_tokens=12", "drafter.train={epochs: 1}"),
        *("drafter.depth=2", "train.threshold=1", "train.epochs=1", "train.acceptance.epochs=1"),
        *("export.tuning_tokens=12", "export.costs=null", "evaluate.prompts_per_workload=1"),
        *(f"export.sv.{name}={model}" for name in ("drafter", "companion")),
    ]
    hvd_train(write_config(tmp_path, model, rows), tmp_path / "out", *options)
    metrics = metrics_of(tmp_path / "out")
    assert metrics["machine"]["device"] == "a pretend device"
    assert metrics["methods"].keys() >= set(METHODS)
    assert all(method["identical_to_greedy"] == 1 for method in metrics["methods"].values())
    assert (tmp_path / "out" / "report" / "index.html").exists()


def test_the_gpu_check_passes_with_the_packages_of_a_bare_machine(tmp_path):
    command = [sys.executable, "-c", BARE_MACHINE, "--device", "pretend", "--output", tmp_path]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Every check passed" in done.stdout
    text = (tmp_path / "gpu_check.json").read_text()
    found = json.loads(text)
    assert (found["finished"], found["faults"], found["warnings"]) == (True, [], [])
    assert found["checks"].keys() == {"attention", "passes", "memory", "methods"}
    batched = {
        row["method"]: row["waits"] for row in found["checks"]["methods"] if row["batch"] == 8
    }
    assert [batched[name] for name in METHODS if name != "sv"] == [1] * 6
    assert str(ROOT) not in text


def test_the_gpu_check_finds_a_wrong_kernel_and_goes_on_after_a_crash(
    device, tmp_path, monkeypatch
):
    def blind_at_long_contexts(starts, ancestry, span):
        return visible_keys(starts.clamp(max=90), ancestry, span)

    def crashing(bench):
        raise RuntimeError("an illegal memory access in /home/someone/venv/kernel.so")

    visible_keys = attention.visible_keys
    monkeypatch.setattr(
        "hvd_train.gpu_check.passes.attention_over",
        lambda memory, heads, *seen: attention.masked_attention(
            memory, heads, blind_at_long_contexts(*seen, memory.shape[2])
        ),
    )
    monkeypatch.setattr(run, "SHAPES", [TINY])
    monkeypatch.setattr(run, "CHECKS", {"first": crashing, "attention": run.check_attention})
    result = hvd_train(None, tmp_path, "--check-gpu", "target.device=pretend", succeeds=False)
    assert "4 checks failed, first first: RuntimeError: an illegal memory" in error_of(result)
    faults = json.loads((tmp_path / "gpu_check.json").read_text())["faults"]
    assert "access in .../kernel.so" in faults[0]
    assert "differs from attention in float32" in faults[-1]
