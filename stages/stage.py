"""What a stage is, and how a run decides which ones to run."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from hvd.base.errors import HVDError
from hvd.base.files import digest
from hvd.base.source_code import code_digest
from hvd_train.common.config import Config
from hvd_train.common.files import (
    INTERNAL,
    atomic_folder,
    files_in,
    folder_digest,
    recover_folder,
    write_json,
)
from hvd_train.common.progress import note


@dataclass(frozen=True)
class Stage:
    """It writes the folder of its module's name, and runs again when that module's code changes."""

    module: str
    reads: tuple[str, ...]
    settings: Callable[[Config], object]  # all else that decides its output
    run: Callable[[Config, Path, Path], None]  # is given the run's folder, and the one to write
    resumes: bool = False  # so it writes in place, and not to a new folder
    is_wanted: Callable[[Config], bool] = lambda config: True

    @property
    def name(self) -> str:
        return self.module.rpartition(".")[2]


def run_stages(stages: Sequence[Stage], config: Config, output: Path, forced: str | None) -> None:
    """Run each stage whose output is missing, changed or stale, and `forced` in any case.

    A stamp records the digests of what a stage read and wrote, so a stage that writes the same
    again leaves later ones fresh.
    """
    written: dict[str, str] = {}
    with _own(output, stages):
        for stage in stages:
            folder, stamp = output / stage.name, output / INTERNAL / f"{stage.name}.json"
            if not stage.is_wanted(config):
                written[stage.name] = ""
                if stage.name == forced:
                    note(f"{stage.name}: the config does not ask for it")
                    folder.mkdir(exist_ok=True)  # DVC expects its outputs all the same
                    stamp.touch()
                continue
            recover_folder(folder)
            inputs = [written[name] for name in stage.reads]
            read = digest([code_digest(stage.module), stage.settings(config), inputs])
            written[stage.name] = folder_digest(folder)
            if stage.name != forced and _read_stamp(stamp) == _stamp(read, written[stage.name]):
                if not forced:
                    note(f"{stage.name}: up to date")
                continue
            with nullcontext(folder) if stage.resumes else atomic_folder(folder) as into:
                stage.run(config, output, into)
            written[stage.name] = folder_digest(folder)
            write_json(stamp, _stamp(read, written[stage.name]))


def _stamp(read: str, wrote: str) -> object:
    return {"format_version": 1, "read": read, "wrote": wrote}


def _read_stamp(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


@contextmanager
def _own(output: Path, stages: Sequence[Stage]) -> Iterator[None]:
    if not (output / INTERNAL).is_dir():
        for stage in stages:
            if files_in(output / stage.name):
                raise HVDError(
                    f"{output / stage.name} holds files, and {output} has no {INTERNAL} folder to "
                    "show that they are hvd-train's; choose another --output."
                )
        (output / INTERNAL).mkdir(parents=True, exist_ok=True)
    lock = FileLock(output / INTERNAL / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise HVDError(
            f"Another run is writing to {output}; wait for it, or choose another --output."
        ) from None
    try:
        yield
    finally:
        lock.release()
