"""Opening a file as text, however it was compressed, encoded and line-ended."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from hvd.errors import HVDError
from hvd_train.workloads.rows import MAX_ROW_CHARS, too_long

_SAMPLE_BYTES = 2**20
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if gzipped else path.open("rb")


def open_text(path: Path) -> TextIO:
    """Undecodable bytes become lone surrogates, so that only their own row is lost."""
    with open_bytes(path) as file:
        encoding = _detect_encoding(file.read(_SAMPLE_BYTES), path)
    return io.TextIOWrapper(open_bytes(path), encoding, errors="surrogateescape")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Lines with their ends, never holding more than the row limit."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARS:
                raise too_long(f"{path}:{number}")
            # Files joined with `cat` keep a byte-order mark at each seam.
            yield number, line.removeprefix("\ufeff")


def _detect_encoding(sample: bytes, path: Path) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if sample.startswith(mark):
            return encoding
    if sample.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise HVDError(f"{path} is a workbook or an archive, not text; save it as CSV (UTF-8)")
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) // 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    # The incremental decoder forgives a character that the sample cuts in two.
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
    undecodable = len(re.findall("[\udc80-\udcff]", text))
    if undecodable <= len(re.findall("[^\x00-\x7f\udc80-\udcff]", text)):
        return "utf-8"
    # Western text has accents here and there; other scripts fill whole words with high bytes.
    if re.search(rb"[\x80-\xff]{4}", sample):
        raise HVDError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    return "cp1252"
