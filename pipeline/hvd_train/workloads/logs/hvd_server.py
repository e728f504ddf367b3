"""What `hvd serve --log` writes: calls in OpenAI's form, with their token ids."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvd.base.constants import CALL_LOG_FORMAT
from hvd.base.errors import HVDError
from hvd_train.workloads.conversation import Call
from hvd_train.workloads.files.formats import find_files, read_rows
from hvd_train.workloads.logs.calls import Guard, api_call
from hvd_train.workloads.rows import Row, RowError, as_object, as_text

_TARGET = ("model", "revision", "dtype")


def recognises(row: Row) -> bool:
    return "hvd_log" in row.values


def read(rows: Iterable[Row], guard: Guard) -> Iterator[Call]:
    for row in rows:
        values = row.values
        if values["hvd_log"] != CALL_LOG_FORMAT:
            raise RowError(f"its log has the format {values['hvd_log']!r}; upgrade hvd")
        request = as_object(values["request"]) | {"time": values["time"]}
        # The server may have missed that two sessions are one, so linking still has its say.
        call = api_call(row.source, request, values["response"], trace=values["session_id"])
        ids = _ids(values["prompt_token_ids"]), _ids(values["token_ids"])
        yield replace(call, token_ids=ids, tokenizer=as_text(values["tokenizer"]))


def logged_target(path: Path) -> dict[str, str]:
    """The model that was served last, if every file here is such a log."""
    target = {}
    with suppress(HVDError):  # reading the workload will report it
        for file in find_files(path):
            row = next(read_rows(file), None)
            if isinstance(row, Row):
                if not recognises(row):
                    return {}
                target = {key: as_text(it) for key in _TARGET if (it := row.values.get(key))}
    return target


def _ids(value: Any) -> list[int]:
    if not isinstance(value, list) or {type(token) for token in value} != {int}:
        raise RowError("its token ids are no list of whole numbers")
    return value
