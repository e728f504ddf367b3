"""Keeps the last request's keys and values, since the next turn of a conversation repeats them."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from hvd.drafters.interface import Drafting
from hvd.targets.handover import Handover
from hvd.targets.interface import Session, Target
from hvd.targets.lean.fixed import FixedSession, FixedTarget
from hvd.targets.lean.graphs import SHORTEST_SPAN
from hvd.targets.lean.session import LeanSession
from hvd.targets.native import NativeSession

_MOST_SPARE_ROOM = 8  # times what a request needs; a larger buffer is given back


class Sessions(NamedTuple):
    """The keys and values of the target and of the drafter."""

    target: Session
    drafting: Drafting | None
    drafter: str | None  # its role
    taps: tuple[int, ...] = ()


class LastTurn:
    def __init__(self) -> None:
        self._kept: Sessions | None = None
        self._tokens: Sequence[int] = ()
        self._longest = 0  # of the turns that the session has served

    def keep(self, target: Target, sessions: Sessions, tokens: Sequence[int]) -> None:
        # An eager stand-in for the static buffer would keep later requests off the graphs.
        fastest = FixedSession if isinstance(target, FixedTarget) else LeanSession | NativeSession
        if isinstance(sessions.target, fastest):
            self._kept, self._tokens = sessions, tokens
            self._longest = max(self._longest, len(tokens))
            if isinstance(target, FixedTarget):
                target.park()

    def resume(
        self,
        target: Target,
        prompt: Sequence[int],
        expected_length: int,
        drafter: str | None,
        taps: tuple[int, ...],
    ) -> tuple[Sessions, int] | None:
        """The sessions, which are handed out once, and how many of their tokens can stay."""
        kept, self._kept = self._kept, None
        pairs = zip(self._tokens, prompt, strict=False)
        # One less, since a head's row holds the following token too.
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) - 1
        is_roomy = self._longest > _MOST_SPARE_ROOM * max(expected_length, SHORTEST_SPAN // 2)
        fits = kept and shared > 0 and (kept.drafter, kept.taps) == (drafter, taps) and not is_roomy
        fits = fits and not isinstance(target, Handover)  # which brings its own keys and values
        if kept and fits and (not isinstance(target, FixedTarget) or target.reclaim(kept.target)):
            return kept, shared
        self._longest = 0
        return None
