"""Keeps the last request's keys and values, since the next turn of a conversation repeats them."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from hvd.drafters.interface import Drafting
from hvd.targets.interface import Session, Target
from hvd.targets.lean.fixed import SHORTEST_SPAN, FixedSession, FixedTarget
from hvd.targets.lean.session import LeanSession
from hvd.targets.native import NativeSession

_MOST_SPARE_ROOM = 8  # times what a request needs; a larger buffer is given back


class Turn(NamedTuple):
    session: Session
    drafting: Drafting | None
    drafter: str | None


class LastTurn:
    def __init__(self) -> None:
        self._turn: Turn | None = None
        self._tokens: Sequence[int] = ()
        self._longest = 0  # of the turns that the session has served

    def keep(self, target: Target, turn: Turn, tokens: Sequence[int]) -> None:
        # An eager stand-in for the static buffer would keep later requests off the graphs.
        fastest = FixedSession if isinstance(target, FixedTarget) else LeanSession | NativeSession
        if isinstance(turn.session, fastest):
            self._turn, self._tokens = turn, tokens
            self._longest = max(self._longest, len(tokens))
            if isinstance(target, FixedTarget):
                target.park()

    def resume(
        self, target: Target, prompt: Sequence[int], expected_length: int, drafter: str | None
    ) -> tuple[Turn | None, int]:
        """The turn, which is handed out once, and how many of its tokens can stay."""
        turn, self._turn = self._turn, None
        pairs = zip(self._tokens, prompt, strict=False)
        # One less, since a head's row holds the following token too.
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) - 1
        is_roomy = self._longest > _MOST_SPARE_ROOM * max(expected_length, SHORTEST_SPAN // 2)
        fits = turn and shared > 0 and turn.drafter == drafter and not is_roomy
        if turn and fits and (not isinstance(target, FixedTarget) or target.reclaim(turn.session)):
            return turn, shared
        self._longest = 0
        return None, 0
