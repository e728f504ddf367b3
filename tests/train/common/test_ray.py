import os
import signal

import psutil
import pytest

from hvd_train.traces.store import TraceStore
from runs import hvd_train, table


def title_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


@pytest.mark.long
def test_two_workers_give_what_one_process_gives_though_one_is_killed(
    finished, tmp_path, monkeypatch
):
    add, killed = TraceStore.add, []

    def add_and_kill_a_worker(self, traces):
        add(self, traces)
        if not killed:
            children = psutil.Process().children(recursive=True)
            workers = [child for child in children if "ray::_Worker" in title_of(child)]
            assert len(workers) == 2
            killed.append(workers[0].pid)
            os.kill(workers[0].pid, signal.SIGKILL)

    small_batches = "traces.batch_tokens=400"
    hvd_train(finished.config, tmp_path / "one", "--stage", "replay", small_batches)
    monkeypatch.setattr(TraceStore, "add", add_and_kill_a_worker)
    hvd_train(
        finished.config, tmp_path / "two", "--stage", "replay", small_batches, "ray.workers=2"
    )
    assert killed
    for stage in ("traces", "replay"):
        assert table(tmp_path / "two", stage).equals(table(tmp_path / "one", stage))
