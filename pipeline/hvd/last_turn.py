"""Keeps the last request's keys and values, since the next turn of a conversation repeats them."""

from collections.abc import Sequence
from itertools import takewhile

import torch

from hvd.targets.fixed import SHORTEST_SPAN, FixedSession, FixedTarget
from hvd.targets.interface import Session, Target
from hvd.targets.lean import LeanSession

_MOST_SPARE_ROOM = 8  # times what a request needs; a larger buffer is given back


class LastTurn:
    """Lean sessions only: a model's own pass may change with adapters or the prompt's length."""

    def __init__(self) -> None:
        self._session: LeanSession | None = None
        self._tokens: Sequence[int] = ()

    def keep(self, target: Target, session: Session, tokens: Sequence[int]) -> None:
        # An eager stand-in for the static buffer would keep later requests off the graphs.
        fastest = FixedSession if isinstance(target, FixedTarget) else LeanSession
        if isinstance(session, fastest):
            self._session, self._tokens = session, tokens[: session.lengths[0]]

    def resume(self, prompt: Sequence[int], expected_length: int) -> Session | None:
        """The session, cut back to what `prompt` shares with it. It is handed out once."""
        session, self._session = self._session, None
        pairs = zip(self._tokens, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if not session or not shared:
            return None
        memory = session.memory
        if memory.shape[3] > _MOST_SPARE_ROOM * max(expected_length, SHORTEST_SPAN):
            return None
        # An overflow spoils every row of its pass, and must not reach this request.
        if not all(bound.isfinite() for bound in torch.aminmax(memory[:, :, :, :shared])):
            return None
        memory[:, :, :, shared:].zero_()
        session.rewind(len(self._tokens) - shared)
        return session
