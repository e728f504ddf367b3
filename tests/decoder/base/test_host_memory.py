import resource
import sys

import psutil
import pytest
import torch

from hvd.base import host_memory
from hvd.base.host_memory import free_host_bytes, zeros

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the limits of Linux")
CPU = torch.device("cpu")


@pytest.fixture
def files(tmp_path, monkeypatch):
    def write(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host_memory, "_PROCESS", tmp_path)
    return write


def test_the_tightest_group_of_version_2_counts_without_its_page_cache(files, tmp_path):
    files({"cgroup": "0::/pod/box", "mountinfo": f"1 2 0:3 / {tmp_path} rw a:1 - cgroup2 none rw"})
    for group, limit in (("pod", 9000), ("pod/box", "max")):
        stat = "anon 10\nfile 700\nactive_file 100\ninactive_file 400"
        values = {"max": limit, "high": "max", "current": 5000, "stat": stat}
        files({f"{group}/memory.{name}": value for name, value in values.items()})
    assert free_host_bytes() == 4500
    files({"pod/box/memory.high": 6000})
    assert free_host_bytes() == 1500


def test_a_container_of_version_1_sees_its_group_at_the_mount(files, tmp_path):
    stat = "hierarchical_memory_limit 9000\ntotal_active_file 100\ntotal_inactive_file 400"
    mount = f"1 2 0:3 /docker/a {tmp_path} rw - cgroup cgroup rw,memory"
    files({"cgroup": "5:cpu:/\n4:memory:/docker/a", "mountinfo": mount})
    assert free_host_bytes() > 9000
    files({"memory.stat": stat, "memory.usage_in_bytes": 5000})
    assert free_host_bytes() == 4500


@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_a_limit_that_is_set_later_counts_and_a_freed_block_is_free_again(kind, used):
    before = resource.getrlimit(kind := getattr(resource, kind))
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), used) + 2**29, before[1]))
    try:
        block = zeros([2**28], torch.uint8, CPU)
        assert free_host_bytes() == pytest.approx(2**28, rel=0.3)
        with pytest.raises(MemoryError):
            zeros([2**29], torch.uint8, CPU)
        del block
        assert free_host_bytes() == pytest.approx(2**29, rel=0.15)
    finally:
        resource.setrlimit(kind, before)
