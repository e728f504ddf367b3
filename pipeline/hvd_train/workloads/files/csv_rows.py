"""Rows of CSV and TSV files. The header is the line that names a column we are looking for."""

import csv
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from hvd.base.errors import HVDError
from hvd_train.workloads.conversation import BadRow
from hvd_train.workloads.files.text import numbered_lines
from hvd_train.workloads.rows import (
    MAX_ROW_CHARS,
    MAX_ROW_VALUES,
    Row,
    fold,
    listed,
    too_long,
    too_many_values,
)

HEADER_WITHIN_LINES = 30
_LONGEST_HEADER = 2**16
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


@dataclass(frozen=True)
class _Header:
    index: int  # of its line
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def csv_rows(path: Path, wanted: Collection[str]) -> Iterator[Row | BadRow]:
    # The limit is process-wide, and its default of 128 kB is below a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = (line for _, line in numbered_lines(path))
    head: list[str] = []
    for line in islice(lines, HEADER_WITHIN_LINES):
        head.append(line)
        if len(line) > _LONGEST_HEADER:
            break
    folded = {fold(name) for name in wanted}
    header = _find_header([line[:_LONGEST_HEADER] for line in head], folded)
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    for name in names:
        if fold(name) in folded and names.count(name) > 1:
            raise HVDError(f"{path}:{header.index + 1}: two columns are called {name}; rename one")

    for source, cells in _records(path, header, chain(head[header.index + 1 :], lines)):
        if cells is None:
            yield BadRow(source, 'text follows a closing quote; write a quote inside a cell as ""')
        elif not any(cell.strip() for cell in cells) or cells == header.cells:
            continue
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield BadRow(
                source,
                f"{len(cells)} cells under {len(names)} columns ({listed(names)}); "
                f"put quotes round text that holds {header.delimiter!r}",
            )
        else:
            pairs = zip_longest(names, cells, fillvalue="")
            yield Row(source, {name: cell for name, cell in pairs if name})


def _records(
    path: Path, header: _Header, lines: Iterator[str]
) -> Iterator[tuple[str, list[str] | None]]:
    """Each record with the line it starts on; None stands for one with broken quoting."""
    # With a single column, a comma can only be part of the text.
    delimiter = header.delimiter if len(header.cells) > 1 else _NO_DELIMITER
    chars = cells = 0

    def within_limits() -> Iterator[str]:
        """The csv module limits each cell, but not how many a record has."""
        nonlocal chars, cells
        for line in lines:
            chars, cells = chars + len(line), cells + line.count(delimiter)
            if chars > MAX_ROW_CHARS or cells > MAX_ROW_VALUES:
                raise too_long(source) if chars > MAX_ROW_CHARS else too_many_values(source)
            yield line

    reader = csv.reader(
        within_limits(),
        delimiter=delimiter,
        # Leading spaces may be a prompt's indentation, unless the header has them too.
        skipinitialspace=any(cell.startswith(" ") for cell in header.cells),
        strict=True,
    )
    while True:
        lines_before, chars, cells = reader.line_num, 0, 0
        source = f"{path}:{header.index + lines_before + 2}"
        try:
            yield source, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error) or reader.line_num > lines_before + 1:
                # Nothing says where the next row starts, so skipping would misread the rest.
                raise HVDError(
                    f"{source}: a quote opens here and is not closed properly; "
                    'close it, and write a quote inside a cell as ""'
                ) from None
            yield source, None


def _find_header(head: list[str], wanted: set[str]) -> _Header | None:
    readings = [
        [_Header(index, delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS]
        for index, line in enumerate(head)
        if line.strip(_DELIMITERS + " \n")
    ]
    if not readings:
        return None

    def naming_a_column(line: list[_Header]) -> _Header | None:
        matches = [each for each in line if wanted & {fold(cell) for cell in each.cells}]
        return max(matches, key=lambda each: len(each.cells), default=None)

    for line, following in zip_longest(readings, readings[1:]):
        if header := naming_a_column(line):
            # A title may happen to be a column's name.
            below = naming_a_column(following) if following and header.width == 1 else None
            return below if below and below.width > 1 else header
    # The caller will name the columns that it misses, and these as the ones it found.
    widest = [max(line, key=lambda each: each.width) for line in readings]
    return next((header for header in widest if header.width > 1), widest[0])


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line.rstrip("\n")], delimiter=delimiter))
    # A quote after padding is literal to the csv module; the padding itself is kept as evidence.
    return [cell.replace('"', "") for cell in cells]
