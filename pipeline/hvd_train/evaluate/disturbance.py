"""Notices timings that other work on the machine has disturbed."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hvd.requests.request import Request

_TOLERATED_SHARE, _TOLERATED_SECONDS = 0.15, 0.01
_LEAST_CYCLES = 4  # for a mean


class TimedRun(NamedTuple):
    request: Request
    waited: float  # the seconds for which it wanted a processor and had none

    @property
    def seconds(self) -> float:
        return sum(cycle.seconds for cycle in self.request.cycles)


def watched(decode: Callable[[], Request]) -> TimedRun:
    """The main thread never sleeps by choice. A worker's waits show only in Linux's own count."""
    queued, idle = _seconds_queued(), time.perf_counter() - time.thread_time()
    request = decode()
    idle = time.perf_counter() - time.thread_time() - idle
    return TimedRun(request, max(idle, _seconds_queued() - queued))


def disturbed(runs: Mapping[str, TimedRun]) -> list[str]:
    """The methods that waited, and `greedy` if its passes were slower than larger ones."""
    lost = {name: run.waited for name, run in runs.items()}
    later = {name: [it.seconds for it in run.request.cycles[1:]] for name, run in runs.items()}
    if means := [statistics.fmean(it) for it in later.values() if len(it) >= _LEAST_CYCLES]:
        slower = sum(later["greedy"]) - min(means) * len(later["greedy"])
        lost["greedy"] = max(lost["greedy"], slower)
    return [
        name
        for name, run in runs.items()
        if lost[name] > max(_TOLERATED_SHARE * run.seconds, _TOLERATED_SECONDS)
    ]


def _seconds_queued() -> float:
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            nanoseconds += int(path.read_text().split()[1])
    return nanoseconds / 1e9
