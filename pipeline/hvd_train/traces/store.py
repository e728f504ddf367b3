"""Keeps trace shards, so that no trace is generated twice and no stale one is used.

`traces/` holds exactly the traces of today's prompts. Other shards move to a hidden folder, from
which rows return when their key is wanted again.
"""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from hvd.base.files import digest
from hvd_train.common.tables import TRACES, shards
from hvd_train.traces.generation import Generated


class TraceStore:
    def __init__(self, folder: Path, retired: Path, keys: Mapping[str, str]) -> None:
        """`keys` gives each request's id a digest of all that decides its trace."""
        self._folder, self._retired = folder, retired
        self.missing: dict[str, list[str]] = {}  # the ids that wait for each key
        unmet = dict(keys)
        stale = []
        for path in shards(self._folder):
            rows = TRACES.read(path, ["id", "key"]).to_pylist()
            if all(unmet.get(row["id"]) == row["key"] for row in rows):
                for row in rows:
                    del unmet[row["id"]]
            else:
                stale.append(path)
        for request_id, key in unmet.items():
            self.missing.setdefault(key, []).append(request_id)

        for path in stale:
            self._retired.mkdir(parents=True, exist_ok=True)
            path.replace(self._retired / path.name)
        for path in self._folder.glob(".*.partial"):
            path.unlink()
        for path in [*shards(self._folder), *shards(self._retired)] if self.missing else ():
            if not self.missing.keys().isdisjoint(TRACES.read(path, ["key"])["key"].to_pylist()):
                self._write_wanted(TRACES.read(path))

    def add(self, traces: Mapping[str, Generated]) -> None:
        rows = [{**vars(trace), "key": key} for key, trace in traces.items()]
        self._write_wanted(pa.Table.from_pylist(rows, TRACES.schema))

    def _write_wanted(self, table: pa.Table) -> None:
        keys = table["key"].to_pylist()
        wanted = [(row, id_) for row, key in enumerate(keys) for id_ in self.missing.pop(key, ())]
        ids = [request_id for _, request_id in wanted]
        shard = table.take([row for row, _ in wanted]).set_column(0, "id", pa.array(ids))
        name = digest([(request_id, keys[row]) for row, request_id in wanted])[:16]
        TRACES.write(self._folder / f"{name}.parquet", shard)
