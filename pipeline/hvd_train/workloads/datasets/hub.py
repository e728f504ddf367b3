"""Streaming rows from the Hugging Face hub."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Any

from hvd.base.errors import HVDError, first_line
from hvd_train.workloads.rows import Row, check_limits, listed, without_nulls

_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class HubSource:
    repository: str
    subset: str | None = None
    split: str = "train"
    files: str | None = None  # a pattern over {split}, where loading by name does not work


def list_hub_files(source: HubSource) -> list[str]:
    """One short request, which fails at once where `datasets` would retry for minutes."""
    import huggingface_hub

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        info = huggingface_hub.dataset_info(source.repository, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # the hub's clients share no narrower base class
        raise _unreadable(source, error) from None
    return sorted(file.rfilename for file in info.siblings or [])


def hub_rows(source: HubSource) -> Iterator[Row]:
    files = list_hub_files(source)
    try:
        for number, values in enumerate(_stream(source, files), 1):
            name = f"{source.repository} row {number}"
            check_limits(name, values)
            yield Row(name, without_nulls(values))
    except HVDError:
        raise
    except Exception as error:
        raise _unreadable(source, error) from None


def _stream(source: HubSource, files: list[str]) -> Iterable[dict[str, Any]]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    if source.files is None:
        rows: Iterable[dict[str, Any]] = datasets.load_dataset(
            source.repository, source.subset, split=source.split, streaming=True
        )
        return rows

    pattern = source.files.format(split=source.split)
    chosen = [file for file in files if fnmatchcase(file, pattern) and "dataset_info" not in file]
    if not chosen:
        raise HVDError(
            f"{source.repository} has no file {pattern} (found: {listed(files)}); "
            "correct the workload's split"
        )
    streams = [
        datasets.load_dataset(
            "parquet" if file.endswith(".parquet") else "json",
            data_files=f"hf://datasets/{source.repository}/{file}",
            split="train",
            streaming=True,
        )
        for file in chosen
    ]
    # Files take turns, so that a limit draws on all of them.
    turns = zip_longest(*map(_unwrapped, streams))
    return (row for turn in turns for row in turn if row is not None)


def _unwrapped(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """`datasets` reads a file shaped {"data": [...]} as one row."""
    for row in rows:
        yield from row["data"] if isinstance(row.get("data"), list) else [row]


def _unreadable(source: HubSource, error: Exception) -> HVDError:
    return HVDError(
        f"cannot read the dataset {source.repository} from the hub ({first_line(error)}); "
        "check its name, subset and split, the network and HF_TOKEN, or use a local path"
    )
