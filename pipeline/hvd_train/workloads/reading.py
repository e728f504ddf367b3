"""From a workload to its conversations: choosing the source, and sorting out bad rows."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from hvd.base.errors import HVDError, first_line
from hvd_train.common.workload import Workload
from hvd_train.workloads import layouts
from hvd_train.workloads.builtin.synthetic import synthetic_conversations, synthetic_file
from hvd_train.workloads.companions import read_spider_schemas, read_tools, with_schema
from hvd_train.workloads.conversation import BadRow, Conversation
from hvd_train.workloads.datasets.hub import HubSource, hub_rows, list_hub_files
from hvd_train.workloads.datasets.paper import PAPER_DATASETS, PaperDataset
from hvd_train.workloads.files.formats import find_files, is_json_named, read_rows, unreadable
from hvd_train.workloads.labels import read_group, read_time
from hvd_train.workloads.rows import MissingColumn, Row, RowError

Items = Iterator[Conversation | BadRow]
# A file in which this many rows lack a column, before any row has it, has the wrong layout.
_ROWS_TO_JUDGE_A_FILE = 100


def read_workload(workload: Workload, root: Path) -> Items:
    """Lazily. A fault of a whole file raises HVDError; a fault of one row is a BadRow."""
    items: Iterable[Conversation | BadRow]
    if workload.builtin:
        items = synthetic_conversations(workload.builtin)
    else:
        items = _read_sources(workload, root)
    if (paper := _paper_dataset(workload)) and paper.shuffle:
        items = sorted(items, key=_shuffled_position)
    count = 0
    for item in items:
        yield item
        count += isinstance(item, Conversation)
        if count == workload.limit:
            return


def workload_files(workload: Workload, root: Path) -> list[Path]:
    """The local files whose content decides what `read_workload` yields."""
    if workload.builtin:
        return [synthetic_file(workload.builtin)]
    files, companion = _local_files(workload, root)
    return sorted([*files, companion] if companion else files)


def check_reachable(workload: Workload, root: Path) -> None:
    """Fail before any long work if the workload's files or hub dataset cannot be read."""
    for path in workload_files(workload, root):
        try:
            path.open("rb").close()
        except OSError as error:
            raise unreadable(path, error) from None
    if workload.dataset and not workload.path:
        list_hub_files(_hub_source(workload))


def _paper_dataset(workload: Workload) -> PaperDataset | None:
    return PAPER_DATASETS.get(workload.dataset or "")


def _hub_source(workload: Workload) -> HubSource:
    paper = _paper_dataset(workload)
    usual = paper.hub if paper else HubSource(str(workload.dataset))
    return replace(
        usual, subset=workload.subset or usual.subset, split=workload.split or usual.split
    )


def _local_files(workload: Workload, root: Path) -> tuple[list[Path], Path | None]:
    """The files of rows, and the one that applies to all rows: tools, or Spider's schemas."""
    path = root / workload.path.expanduser() if workload.path else None
    files = find_files(path) if path else []
    candidates = []
    if workload.tools_file:
        candidates = find_files(root / workload.tools_file.expanduser())
    elif path and workload.dataset == "spider":
        beside = files if path.is_dir() else sorted(path.parent.iterdir())
        candidates = [file for file in beside if is_json_named(file, "tables")]
    elif path and not workload.dataset and len(files) > 1:
        candidates = [
            file for file in files if file.parent == path and is_json_named(file, "tools")
        ]
    if not candidates:
        return files, None
    return [file for file in files if not file.samefile(candidates[0])], candidates[0]


def _read_sources(workload: Workload, root: Path) -> Items:
    files, companion = _local_files(workload, root)
    convert: Callable[[Row], Iterable[Conversation]]
    if paper := _paper_dataset(workload):
        schemas = read_spider_schemas(companion) if companion else {}
        convert = partial(_paper_conversations, paper=paper, schemas=schemas)
    else:
        tools = read_tools(companion) if companion else None

        def convert(row: Row) -> Iterable[Conversation]:
            return [layouts.read_conversation(row, workload, tools)]

    if workload.path:
        sources = [read_rows(file, layouts.prompt_columns(workload)) for file in files]
    else:
        sources = [hub_rows(_hub_source(workload))]
    empty = True
    for rows in sources:
        for item in _convert_rows(rows, convert, workload):
            empty = False
            yield item
    if empty:
        name = root / workload.path if workload.path else workload.dataset
        raise HVDError(f"{name} holds no prompts; add rows, below a header if it is a table")


def _paper_conversations(
    row: Row, paper: PaperDataset, schemas: dict[str, str]
) -> list[Conversation]:
    try:
        return list(paper.prompts(with_schema(row, schemas)))
    except HVDError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        fault = f"{type(error).__name__}: {first_line(error)}"
        raise RowError(f"not in this dataset's layout ({fault})") from None


def _convert_rows(
    rows: Iterable[Row | BadRow],
    convert: Callable[[Row], Iterable[Conversation]],
    workload: Workload,
) -> Items:
    """One file's items. Bad rows at its start wait until a good one shows that the layout fits."""
    waiting: list[BadRow] = []
    misfit: HVDError | None = None
    fits = False
    for row in rows:
        if isinstance(row, BadRow):
            waiting.append(row)
        else:
            try:
                opened = layouts.open_request(row)
                conversations = [_finish(each, opened, workload) for each in convert(opened)]
            except RowError as error:
                waiting.append(BadRow(row.source, str(error)))
                if not isinstance(error, MissingColumn):
                    fits = True
                elif misfit is None:
                    misfit = HVDError(f"{row.source}: {error}; {error.cure}")
            else:
                fits = True
                yield from waiting
                waiting.clear()
                yield from conversations
        if fits or len(waiting) >= _ROWS_TO_JUDGE_A_FILE:
            if misfit and not fits:
                raise misfit
            yield from waiting
            waiting.clear()
    if misfit and not fits:
        raise misfit
    yield from waiting


def _finish(conversation: Conversation, row: Row, workload: Workload) -> Conversation:
    """Check what every layout must satisfy, and add the group and time that the workload names."""
    messages = conversation.messages
    if not any(each["role"] != "assistant" and each["content"].strip() for each in messages):
        raise RowError("the prompt is empty")
    try:
        json.dumps([messages, conversation.tools], ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise RowError("the text is not valid Unicode; save the file as UTF-8") from None
    return replace(
        conversation,
        group=read_group(row, workload.group) if workload.group else conversation.group,
        time=read_time(row, workload.time) if workload.time else None,
    )


def _shuffled_position(item: Conversation | BadRow) -> bytes:
    """By content, so that file order does not matter. Bad rows go first: no limit hides them."""
    if isinstance(item, BadRow):
        return b""
    return hashlib.sha256(json.dumps(item.messages).encode()).digest()
