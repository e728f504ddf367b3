"""A run that dies anywhere, then runs again, ends as a clean run does."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from hvd_train.common import files
from runs import error_of, hvd_train, metrics_of, table

STAGES = ["prompts", "traces", "replay", "train", "export", "evaluate", "report"]

# Kills the command for good, just before it would rename a file or folder of the given stage.
KILLED_RUN = """
import os, signal, sys
from hvd_stages.cli import app

stage = sys.argv.pop(1)

def die(event, arguments):
    if event == "os.rename" and stage in str(arguments[0]).rpartition("/out/")[2].split("/")[0]:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die)
app()
"""


def assert_like_a_clean_run(output, clean):
    for stage in ("prompts", "traces", "replay"):
        assert table(output, stage).equals(table(clean, stage))
    for name in ("predictor.safetensors", "warm_cache.safetensors"):
        assert (output / "export" / name).read_bytes() == (clean / "export" / name).read_bytes()
    ours, theirs = metrics_of(output), metrics_of(clean)
    assert ours["predictor"] == theirs["predictor"]
    for method, row in theirs["methods"].items():
        assert ours["methods"][method]["cycles_per_1k"] == row["cycles_per_1k"]
    assert not list(output.rglob("*.partial"))


def test_kill_9_in_every_stage(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for stage in STAGES:
        arguments = [stage, "--config", finished.config, "--output", tmp_path / "out"]
        done = subprocess.run([sys.executable, "-c", KILLED_RUN, *arguments], capture_output=True)
        assert done.returncode == -9, done.stderr
    hvd_train(finished.config, tmp_path / "out")
    assert_like_a_clean_run(tmp_path / "out", finished.output)


def test_a_full_disk_in_every_stage(finished, tmp_path, monkeypatch):
    output, flush = tmp_path / "out", files.flush
    for stage in STAGES:

        def full(path, stage=stage):
            if stage in path.relative_to(output).parts[0]:
                path.write_bytes(path.read_bytes()[:10])
                raise OSError(errno.ENOSPC, "No space left on device")
            flush(path)

        with monkeypatch.context() as patch:
            patch.setattr(files, "flush", full)
            patch.setattr("hvd.base.files.flush", full)
            assert "No space left" in error_of(hvd_train(finished.config, output, succeeds=False))
    hvd_train(finished.config, output)
    assert_like_a_clean_run(output, finished.output)


def test_death_between_the_two_renames_keeps_the_old_output(finished, output):
    (output / "export").rename(output / ".export.old")
    assert "export: up to date" in hvd_train(finished.config, output).stderr


def test_a_second_run_on_one_folder_is_turned_away(finished, output):
    before = files.folder_digest(output)
    with FileLock(output / ".hvd" / "lock"):
        failed = hvd_train(finished.config, output, "prompts.seed=1", succeeds=False)
    assert "Another run" in error_of(failed)
    assert files.folder_digest(output) == before


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_training_processes_learn_what_one_learns(finished, output, strategy, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    trainer = f"train.trainer={{devices: 2, strategy: {strategy}}}"
    command = [Path(sys.executable).with_name("hvd-train"), "--config", finished.config]
    done = subprocess.run([*command, "--output", output, trainer], capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr
    ours, theirs = (metrics_of(run)["predictor"] for run in (output, finished.output))
    assert ours["average_precision"] == pytest.approx(theirs["average_precision"], abs=0.02)
