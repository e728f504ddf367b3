"""Decides how deep the server's EAGLE3 head drafts, and knows what that costs."""

import time
from collections.abc import Callable, Mapping, Sequence

from hvd.allocation.policy import Contexts
from hvd.base.tree import Tree
from hvd.serving.step import RunHead

FIRST_DEPTH = 3
_DEEPEST, _DEPTH_STEP = 8, 0.125
_TIME_STEP = 0.1


class HeadSchedule:
    """It runs once in a step, asked or not, or its keys and values would have gaps."""

    def __init__(self, in_lockstep: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._in_lockstep = in_lockstep  # with other workers, whose timing differs
        self._clock = clock
        self._depth: float = FIRST_DEPTH
        self._seconds: dict[int, float] = {}  # by depth
        self._run: RunHead | None = None
        self.is_timed = False  # in this step; reading a prompt takes longer
        self._drafts: tuple[list[list[int]], list[list[float]]] = [], []
        self._offered: dict[int, Tree] = {}

    @property
    def catching_up(self) -> float:
        """The seconds that it takes in any case."""
        return self._seconds.get(0, 0.0)

    def begin(self, run: RunHead) -> None:
        self._run, self.is_timed, self._drafts, self._offered = run, False, ([], []), {}
        if self._in_lockstep:
            self._run_once(FIRST_DEPTH)

    def propose(self, contexts: Contexts, rows: Sequence[int]) -> tuple[dict[int, Tree], float]:
        """Its chains, and the seconds for each that drafting adds to catching up."""
        self._run_once(round(self._depth))
        tokens, steps = self._drafts
        for row in rows if tokens else ():
            root, room = contexts[row].root, contexts[row].room
            self._offered[row] = Tree.chain(root, tokens[row][:room], "drafter", steps[row][:room])
        seconds = max(0.0, self._seconds.get(round(self._depth), 0.0) - self.catching_up)
        return self._offered, seconds / len(rows)

    def end(self) -> None:
        self._run_once(0)

    def adjust(self, chosen: Mapping[int, Tree]) -> None:
        """It settles at the depth whose last token is worth verifying half of the time."""
        offers = self._offered.items()
        if used := [len(it.path_along(chosen[row].tokens[1:])) == len(it) for row, it in offers]:
            change = _DEPTH_STEP if any(used) else -_DEPTH_STEP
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
