"""What a run shows: tables, notes, and progress as a bar or, in a log, a line now and then."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from hvd.base.errors import printable

_SECONDS_BETWEEN_LINES = 20
_MOST_LISTED = 10

Advance = Callable[[int], None]


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def plain_table(header: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> Table:
    table = Table(header[0], box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Advance]:
    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as bar:
            task = bar.add_task(escape(printable(label)), total=total)
            yield lambda steps: bar.advance(task, steps)
        return

    done, last_line = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, last_line
        done += steps
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            note(f"{label}: {done}" + (f"/{total}" if total else ""))

    yield advance
