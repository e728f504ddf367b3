"""Lets threads and streams take turns at one set of models."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Protocol

from hvd.engine.loop import Engine


class User(Protocol):
    def clear_cache(self) -> None: ...


class EngineLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a caller's processor or criterion may use the decoder too
        self._abandoned = deque[Engine]()
        self.users = weakref.WeakSet[User]()
        _LOCKS.add(self)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            while self._abandoned:
                engine = self._abandoned.pop()
                engine.abort(*engine.requests)
            yield

    def run(self, engine: Engine) -> None:
        """All steps at once, so that waiting threads hold no keys and values."""
        with self.held():
            deque(self.steps(engine), maxlen=0)

    def steps(self, engine: Engine) -> Generator[None, None, None]:
        """Others may run between two steps, so a stream that nobody reads blocks nothing."""
        try:
            while not engine.is_idle:
                with self.held():
                    has_news = bool(engine.step())
                if has_news:
                    yield
        finally:
            if not engine.is_idle:  # the collector may run this in any thread, without the lock
                self._abandoned.append(engine)

    def recover_from_fork(self) -> None:
        """The thread that held the lock is gone, and may have left a cache half written."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock = threading.RLock()
        self._abandoned.clear()
        for user in self.users:
            user.clear_cache()


def _recover_from_fork() -> None:
    for lock in _LOCKS:
        lock.recover_from_fork()


_LOCKS = weakref.WeakSet[EngineLock]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_recover_from_fork)
