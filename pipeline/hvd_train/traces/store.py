"""Keeps trace shards, so that no trace is generated twice and no stale one is used.

`traces/` holds exactly the traces of today's prompts. Other shards move to a hidden folder, from
which rows return when their key is wanted again.
"""

import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from hvd.base.errors import HVDError
from hvd.base.files import digest
from hvd_train.common.files import INTERNAL
from hvd_train.common.stage_folder import StageFolder
from hvd_train.common.tables import SHARD_NAMES, TRACES, DamagedTable
from hvd_train.traces.generation import Generated

TRACE_SHARD = SHARD_NAMES["traces"]


class TraceStore:
    def __init__(self, output: Path, keys: Mapping[str, str], vocabulary: int) -> None:
        """`keys` gives each request's id a digest of all that decides its trace."""
        self._folder = StageFolder(output, "traces", TRACE_SHARD)
        self._vocabulary = vocabulary
        self.missing: dict[str, list[str]] = {}  # the ids that wait for each key
        folder, retired = self._folder.path, output / INTERNAL / "retired-traces"
        unmet, stale = dict(keys), []
        for path, rows in self._whole_shards(folder):
            if all(unmet.get(request_id) == key for request_id, key in rows):
                for request_id, _ in rows:
                    del unmet[request_id]
            else:
                stale.append(path)
        # No shard is missing or extra, so one has changed, and such old ones have no checksums.
        if not unmet and not stale and self._folder.has_changed_somehow():
            self._folder.set_aside(folder, [path.name for path in _trace_shards(folder)])
            unmet = dict(keys)
        for request_id, key in unmet.items():
            self.missing.setdefault(key, []).append(request_id)

        for path in stale:
            retired.mkdir(parents=True, exist_ok=True)
            shutil.move(path, retired / path.name)
        for path in folder.glob(f".{'[0-9a-f]' * 16}.parquet.partial"):
            path.unlink()
        for place in (folder, retired):
            for path, rows in self._whole_shards(place) if self.missing else ():
                if any(key in self.missing for _, key in rows):
                    self._write_wanted(TRACES.read(path))

    def add(self, traces: Mapping[str, Generated]) -> None:
        rows = [{**vars(trace), "key": key} for key, trace in traces.items()]
        if self._has_foreign_ids(table := pa.Table.from_pylist(rows, TRACES.schema)):
            raise HVDError(
                f"An output has token ids beyond the {self._vocabulary} of target.model; give a "
                "model whose tokenizer fits its config."
            )
        self._write_wanted(table)

    def _write_wanted(self, table: pa.Table) -> None:
        keys = table["key"].to_pylist()
        wanted = [(row, id_) for row, key in enumerate(keys) for id_ in self.missing.pop(key, ())]
        ids = [request_id for _, request_id in wanted]
        shard = table.take([row for row, _ in wanted]).set_column(0, "id", pa.array(ids))
        TRACES.write(self._folder.path / _shard_name(_keyed_ids(shard)), shard)

    def _whole_shards(self, folder: Path) -> Iterator[tuple[Path, list[tuple[str, str]]]]:
        """Each with its rows' ids and keys. Damaged ones are set aside, and so made again."""
        damaged = []
        for path in _trace_shards(folder):
            if rows := self._checked_rows(path):
                yield path, rows
            else:
                damaged.append(path.name)
        self._folder.set_aside(folder, damaged)

    def _checked_rows(self, path: Path) -> list[tuple[str, str]] | None:
        try:
            table = TRACES.read(path)
            table.validate(full=True)
        except (DamagedTable, pa.ArrowInvalid):
            return None
        if table.schema != TRACES.schema or path.name != _shard_name(rows := _keyed_ids(table)):
            return None
        return None if self._folder.is_altered(path) or self._has_foreign_ids(table) else rows

    def _has_foreign_ids(self, table: pa.Table) -> bool:
        columns = (pc.list_flatten(table[it], recursive=True) for it in ("output_ids", "top_ids"))
        bounds = (it for column in columns for it in pc.min_max(column).as_py().values())
        return any(it and not 0 <= it < self._vocabulary for it in bounds)


def _trace_shards(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(TRACE_SHARD, path.name))


def _keyed_ids(table: pa.Table) -> list[tuple[str, str]]:
    return list(zip(table["id"].to_pylist(), table["key"].to_pylist(), strict=True))


def _shard_name(rows: list[tuple[str, str]]) -> str:
    return f"{digest(rows)[:16]}.parquet"
