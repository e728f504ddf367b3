"""Rows of Parquet files. A few bytes can stand for gigabytes, so sizes are checked first."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hvd_train.workloads.conversation import BadRow
from hvd_train.workloads.files.text import flood, is_flood, open_bytes
from hvd_train.workloads.rows import (
    MAX_ROW_CHARS,
    MAX_ROW_VALUES,
    Row,
    RowError,
    check_limits,
    decoded,
    too_long,
    too_many_values,
    without_nulls,
)


def parquet_rows(path: Path) -> Iterator[Row | BadRow]:
    with open_bytes(path) as file:
        table = pq.ParquetFile(file)
        row_type = pa.struct(table.schema_arrow)
        number = 0
        for group in range(table.num_row_groups):
            _check_sizes(path, file, table, group)
            # One at a time, as each of many rows may repeat one huge value.
            for batch in table.iter_batches(1, [group], use_threads=False):
                [values] = batch.to_pylist(maps_as_pydicts="lossy")
                number += 1
                source = f"{path} row {number}"
                check_limits(source, values)
                try:
                    yield Row(source, _open_json(without_nulls(values), row_type))
                except RowError as error:
                    yield BadRow(source, str(error))


def _check_sizes(path: Path, file: BinaryIO, table: pq.ParquetFile, group: int) -> None:
    held = table.metadata.row_group(group)
    for chunk in map(held.column, range(held.num_columns)):
        if is_flood(chunk.total_uncompressed_size, chunk.total_compressed_size):
            raise flood(path)
        if chunk.num_values > MAX_ROW_VALUES * held.num_rows:
            raise too_many_values(str(path))
        # A list may repeat one entry of the dictionary any number of times.
        repeats = chunk.has_dictionary_page and chunk.num_values > held.num_rows
        if repeats and chunk.physical_type == "BYTE_ARRAY":
            names = [chunk.path_in_schema]
            packed = pq.ParquetFile(file, metadata=table.metadata, read_dictionary=names)
            columns = packed.read_row_group(group, names).columns
            if sum(_characters(each) for column in columns for each in column.chunks) > (
                MAX_ROW_CHARS * held.num_rows
            ):
                raise too_long(str(path))


def _characters(values: pa.Array) -> int:
    """Of the text that dictionaries stand for, without making it."""
    if isinstance(values, pa.DictionaryArray):
        return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
    if isinstance(values, pa.StructArray):
        return sum(map(_characters, values.flatten()))
    is_list = isinstance(values, pa.ListArray | pa.LargeListArray)
    return _characters(values.values) if is_list else 0


def _open_json(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores objects whose keys vary, such as messages, in Arrow's JSON type."""
    if isinstance(kind, pa.JsonType):
        return decoded(value, "a JSON cell")
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _open_json(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and isinstance(kind, pa.ListType | pa.LargeListType):
        return [_open_json(item, kind.value_type) for item in value]
    return value
