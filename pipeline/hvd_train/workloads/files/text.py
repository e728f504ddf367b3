"""Opening a file as text, however it was compressed, encoded and line-ended."""

import gzip
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from hvd.base.errors import HVDError
from hvd_train.workloads.rows import MAX_ROW_CHARS, too_long

_SAMPLE_BYTES = 2**20
_MOST_EXPANSION = 200  # real logs shrink by far less, and gzip cannot pass about 1,000
_LINE_COST = 20  # in characters, so that a flood of empty lines counts too
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Up to the first line that is not ASCII, so that one damaged row does not change the others.
_FIRST_LINES = re.compile(rb"[\0-\x7f]*[^\n]*\n?\0*")


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Undecodable bytes become lone surrogates, so that only their own row is lost."""
    with open_bytes(path) as file:
        sample = file.read(_SAMPLE_BYTES)
    if sample.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise HVDError(f"{path} is a workbook or an archive, not text; save it as CSV (UTF-8)")
    evidence = next(_FIRST_LINES.finditer(sample))[0]
    evidence += b" " * (-len(evidence) % 4)  # whole code units, in any of the encodings
    found = chardet.detect(
        evidence, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding = found["encoding"] or "utf-8"
    # Western text has accents here and there; other scripts fill whole words with high bytes.
    if encoding == "cp1252" and re.search(rb"[\x80-\xff]{4}", sample):
        raise HVDError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines with their ends, never holding more than the row limit."""
    for number, line in enumerate(bounded_lines(path), 1):
        if line is None:
            raise too_long(f"{path}:{number}")
        yield number, line


def bounded_lines(path: Path) -> Iterator[str | None]:
    """None stands for a line past the row limit."""
    is_inside_long_line = False
    for piece in pieces(path, lambda file: file.readline(MAX_ROW_CHARS + 1)):
        if not is_inside_long_line:
            # Files joined with `cat` keep a byte-order mark at each seam.
            yield None if len(piece) > MAX_ROW_CHARS else piece.removeprefix("\ufeff")
        is_inside_long_line = not piece.endswith("\n")


def pieces(path: Path, read: Callable[[TextIO], str]) -> Iterator[str]:
    """What `read` returns until the file ends, unless a few bytes turn into a flood of text."""
    with open_text(path) as file:
        chars = 0
        while piece := read(file):
            yield piece
            chars += len(piece) + _LINE_COST
            if chars > MAX_ROW_CHARS and is_flood(chars, os.lseek(file.fileno(), 0, os.SEEK_CUR)):
                raise flood(path)


def is_flood(size: int, packed_size: int) -> bool:
    return size > 2 * MAX_ROW_CHARS and size > _MOST_EXPANSION * packed_size


def flood(path: Path) -> HVDError:
    return HVDError(
        f"{path} expands to over {_MOST_EXPANSION} times its size; "
        "if it holds real data, save it without compression"
    )
