"""SWE-agent's and mini-SWE-agent's trajectories: a document for each session."""

from collections.abc import Iterable, Iterator

from hvd_train.workloads.conversation import Call, Message
from hvd_train.workloads.fields.answers import one_answer
from hvd_train.workloads.fields.labels import logged_time
from hvd_train.workloads.fields.messages import normalise_message, normalise_tools
from hvd_train.workloads.logs.calls import Guard, transcript_calls
from hvd_train.workloads.rows import Row, as_list, as_object, as_text, at_path


def recognises(row: Row) -> bool:
    first = as_object(next(iter(as_list(row.values.get("history"))), None))
    return "role" in first and bool(row.values.keys() & {"trajectory", "info", "environment"})


def recognises_mini(row: Row) -> bool:
    named = as_text(row.values.get("trajectory_format")).startswith("mini-swe-agent")
    return "messages" in row.values and (
        named or "model_stats" in as_object(row.values.get("info"))
    )


def read(rows: Iterable[Row], guard: Guard) -> Iterator[Call]:
    for row in rows:
        messages: list[Message] = []
        answers = {}
        for raw in row.values.get("history") or row.values["messages"]:
            if raw.get("role") == "exit":
                continue
            found = one_answer(raw) if raw.get("object") == "response" else normalise_message(raw)
            if found and found[0]["role"] == "assistant" and not raw.get("is_demo"):
                records = (raw, at_path(raw, "extra"), at_path(raw, "extra.response"))
                times = (logged_time(as_object(record)) for record in records)
                answers[len(messages)] = next(filter(None, times), None)
            messages += found
        tools = normalise_tools(row.values.get("tools"))
        yield from transcript_calls(row.source, messages, answers, tools=tools, group=row.source)
