"""Keeps the last request's keys and values, since the next turn of a conversation repeats them."""

from collections.abc import Sequence
from itertools import takewhile

from hvd.targets.interface import Session
from hvd.targets.lean import LeanSession


class LastTurn:
    """Lean sessions only: a model's own pass may change with adapters or the prompt's length."""

    def __init__(self) -> None:
        self._session: LeanSession | None = None
        self._tokens: Sequence[int] = ()

    def keep(self, session: Session, tokens: Sequence[int]) -> None:
        if isinstance(session, LeanSession):
            self._session, self._tokens = session, tokens[: session.lengths[0]]

    def resume(self, prompt: Sequence[int]) -> Session | None:
        """The session, cut back to what `prompt` shares with it. It is handed out once."""
        session, self._session = self._session, None
        pairs = zip(self._tokens, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if session is None or not shared:
            return None
        session.rewind(len(self._tokens) - shared)
        session.memory[:, :, :, shared:].zero_()  # an overflow must not reach this request
        return session
