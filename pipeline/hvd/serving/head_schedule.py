"""Decides how deep the server's EAGLE3 head drafts, and knows what that costs."""

import time
from collections.abc import Callable

from hvd.serving.step import RunHead

FIRST_DEPTH = 3
_DEEPEST, _DEPTH_STEP = 8, 0.125
_TIME_STEP = 0.1


class Head:
    """It runs once in a step, asked or not, or its keys and values would have gaps."""

    def __init__(self, in_lockstep: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._in_lockstep = in_lockstep  # with other workers, whose timing differs
        self._clock = clock
        self._depth: float = FIRST_DEPTH
        self._seconds: dict[int, float] = {}  # by depth
        self._run: RunHead | None = None
        self.is_timed = False  # in this step; reading a prompt takes longer
        self._drafts: tuple[list[list[int]], list[list[float]]] = [], []

    @property
    def catching_up(self) -> float:
        """The seconds that it takes in any case."""
        return self._seconds.get(0, 0.0)

    @property
    def asking(self) -> float:
        """The seconds that a draft adds to those."""
        return max(0.0, self._seconds.get(round(self._depth), 0.0) - self.catching_up)

    def begin(self, run: RunHead) -> None:
        self._run, self.is_timed, self._drafts = run, False, ([], [])
        if self._in_lockstep:
            self._run_once(FIRST_DEPTH)

    def drafts(self) -> tuple[list[list[int]], list[list[float]]]:
        self._run_once(round(self._depth))
        return self._drafts

    def end(self) -> None:
        self._run_once(0)

    def adjust(self, last_token_was_used: bool) -> None:
        """It settles at the depth whose last token is worth verifying half of the time."""
        change = _DEPTH_STEP if last_token_was_used else -_DEPTH_STEP
        self._depth = min(max(self._depth + change, 1), _DEEPEST)

    def _run_once(self, depth: int) -> None:
        run, self._run = self._run, None
        if run:
            started = self._clock()
            self._drafts = run(depth)
            if self.is_timed:
                seconds = self._clock() - started
                known = self._seconds.get(depth, seconds)
                self._seconds[depth] = min(
                    seconds, known + _TIME_STEP * min(seconds - known, known)
                )
