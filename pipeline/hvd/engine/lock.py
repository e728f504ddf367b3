"""Lets threads and streams take turns at one engine."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager

from hvd.engine.loop import Passes


class EngineLock:
    """Passes run, and are closed, only under its lock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a caller's processor or criterion may use the decoder too
        self._paused: set[Passes] = set()  # held here, or the collector could close one unlocked
        self._abandoned: deque[Passes] = deque()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            while self._abandoned:
                passes = self._abandoned.pop()
                self._paused.discard(passes)
                passes.close()
            yield

    def run(self, passes: Passes) -> None:
        """All at once, so that waiting threads hold no keys and values."""
        with self.held(), closing(passes):
            deque(passes, maxlen=0)

    def step_through(self, passes: Passes) -> Passes:
        """Others may run between two passes, so a stream that nobody reads blocks nothing."""
        self._paused.add(passes)
        try:
            while True:
                with self.held():
                    if next(passes, StopIteration) is StopIteration:
                        return
                yield
        finally:
            self._abandoned.append(passes)  # this may run in any thread, at any time
