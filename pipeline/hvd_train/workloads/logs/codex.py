"""Codex's sessions: a line for each event, of which some are the Responses API's items."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from hvd_train.workloads.conversation import Call, Message, user_message
from hvd_train.workloads.fields.labels import logged_time
from hvd_train.workloads.fields.messages import joined, normalise_messages, system_messages
from hvd_train.workloads.logs.calls import Guard, transcript_calls
from hvd_train.workloads.rows import Row, as_object, at_path

_EVENTS = ("session_meta", "response_item", "event_msg", "turn_context")
_NOT_MESSAGES = (None, "ghost_snapshot", "other")
_PARENT = "source.subagent.thread_spawn.parent_thread_id"


@dataclass
class _History:
    source: str
    session: str
    system: list[Message]
    messages: list[Message]
    answers: dict[int, float | None] = field(default_factory=dict)

    def add(self, message: Message, time: float | None) -> None:
        """An unbroken run of items that the model wrote is one answer."""
        if message["role"] == "assistant":
            if len(self.messages) - 1 in self.answers:
                message = joined([self.messages.pop(), message])
            self.answers.setdefault(len(self.messages), time)
        self.messages.append(message)

    def calls(self) -> Iterator[Call]:
        """A fork's file tells them again, with new times."""
        fields = {"group": self.session, "is_retold": True}
        return transcript_calls(self.source, self.messages, self.answers, **fields)


def recognises(row: Row) -> bool:
    return _is_old_header(row) or ("payload" in row.values and row.values.get("type") in _EVENTS)


def read(rows: Iterable[Row], guard: Guard) -> Iterator[Call]:
    history, began = None, None
    for row in rows:
        history = history or _History(row.source, row.source, [], [])
        with guard(row.source):
            kind = "session_meta" if _is_old_header(row) else row.values.get("type")
            payload = as_object(row.values.get("payload", row.values))
            is_item = kind == "response_item" or "payload" not in row.values
            if kind == "session_meta":
                yield from history.calls()
                began = logged_time(row.values)
                system = system_messages(payload.get("base_instructions"))
                session = str(at_path(payload, _PARENT) or payload.get("id") or row.source)
                history = _History(row.source, session, system, list(system))
            elif kind == "compacted":
                kept = normalise_messages(payload.get("replacement_history") or [])
                kept = history.system + (kept or [user_message(payload["message"])])
                yield from history.calls()
                history = _History(row.source, history.session, history.system, kept)
            elif is_item and payload.get("type") not in _NOT_MESSAGES:
                for message in normalise_messages([payload]):
                    history.add(message, logged_time(row.values) or began)
    yield from history.calls() if history else ()


def _is_old_header(row: Row) -> bool:
    """Early versions wrote this line, and then bare items."""
    return row.values.keys() - {"git"} == {"id", "timestamp", "instructions"}
