"""The pipeline's Parquet formats. Each file names its format and version."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from hvd.base.errors import HVDError, first_line
from hvd.base.files import atomic_file
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES

_IDS = pa.list_(pa.int32())
_VERSION_KEY = b"hvd.format_version"
_REPLAY_SHARD = r"(train-\d\d|validation|test)"
# By folder. Any other Parquet file in it is the user's.
SHARD_NAMES = {
    "prompts": r"\d{5}\.parquet",
    "traces": r"[0-9a-f]{16}\.parquet",
    "replay": rf"{_REPLAY_SHARD}-\d{{4}}\.parquet",
    "candidates": rf"{_REPLAY_SHARD}\.parquet",
}


class DamagedTable(HVDError):
    """Unlike one of a newer format, it may be made again."""


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    schema: pa.Schema

    def write(self, path: Path, rows: Any, row_group_size: int | None = None) -> None:
        """`rows` is a table, a dict of columns, or a list of dicts."""
        if isinstance(rows, list):
            rows = pa.Table.from_pylist(rows, self.schema)
        table = pa.table(rows, self.schema) if isinstance(rows, dict) else rows
        labels = {b"hvd.format": self.name, _VERSION_KEY: str(self.version)}
        with atomic_file(path) as partial:
            pq.write_table(
                table.replace_schema_metadata(labels),
                partial,
                row_group_size,
                compression="zstd",
                write_page_checksum=True,
            )

    def open(self, path: Path) -> pq.ParquetFile:
        try:
            file = pq.ParquetFile(path, page_checksum_verification=True)
            version = int(file.schema_arrow.metadata[_VERSION_KEY])
        except (KeyError, OSError, TypeError, ValueError, pa.ArrowException) as error:
            raise self._damaged(path, error) from error
        if version > self.version:
            raise HVDError(
                f"{path} has the newer {self.name} format {version}, and this HVD reads up to "
                f"{self.version}; upgrade hvd."
            )
        return file

    def read(self, path: Path, columns: Sequence[str] | None = None) -> pa.Table:
        """The columns that an older version lacks are null."""
        with self.open(path) as file:
            try:
                table = file.read(columns)
            except (OSError, ValueError, pa.ArrowException) as error:
                raise self._damaged(path, error) from error
            is_older = int(file.schema_arrow.metadata[_VERSION_KEY]) < self.version
        for name in columns or self.schema.names:
            if is_older and name not in table.column_names:
                added = self.schema.field(name)
                table = table.append_column(added, pa.nulls(len(table), added.type))
        return table

    def _damaged(self, path: Path, error: Exception) -> DamagedTable:
        return DamagedTable(
            f"{path} is not a whole {self.name} file ({first_line(error)}); "
            "remove it, and its rows will be made again."
        )


PROMPTS = Format(
    "prompts",
    2,
    pa.schema(
        {
            "id": pa.string(),
            "workload": pa.string(),
            "split": pa.string(),
            "group": pa.string(),
            "conversation": pa.string(),
            "turn": pa.int32(),
            "time": pa.float64(),
            "shared_prefix": pa.int32(),
            "prompt_ids": _IDS,
            "logged_ids": _IDS,
            "owner": pa.string(),
        }
    ),
)
TRACES = Format(
    "traces",
    2,
    pa.schema(
        {
            "id": pa.string(),
            "key": pa.string(),
            "output_ids": _IDS,
            "finish_reason": pa.string(),
            "top_ids": pa.list_(_IDS),
            "top_probs": pa.list_(pa.list_(pa.float32())),
            "state_keys": pa.large_binary(),
        }
    ),
)
REPLAY = Format(
    "replay",
    3,
    pa.schema(
        {
            "id": pa.string(),
            "position": pa.int32(),
            "split": pa.string(),
            **dict.fromkeys(FEATURE_NAMES, pa.float32()),
            "accepted_length": pa.int32(),
            "cut_short": pa.bool_(),
        }
    ),
)
CANDIDATES = Format(
    "candidates",
    3,
    pa.schema(
        {
            "id": pa.string(),
            **dict.fromkeys(CANDIDATE_FEATURES, pa.float32()),
            "accepted": pa.bool_(),
        }
    ),
)


def is_shard(path: Path) -> bool:
    pattern = SHARD_NAMES.get(path.parent.name)
    return bool(pattern and re.fullmatch(pattern, path.name))


def shards(folder: Path, prefix: str = "") -> list[Path]:
    return sorted(filter(is_shard, folder.glob(f"{prefix}*.parquet")))


def arrays(column: pa.ChunkedArray) -> list[NDArray[Any]]:
    """A list column's rows as views of one array; a null row is empty."""
    lists = column.combine_chunks()
    ends = np.cumsum(lists.value_lengths().fill_null(0).to_numpy())
    return np.split(lists.flatten().to_numpy(), ends)[:-1]
