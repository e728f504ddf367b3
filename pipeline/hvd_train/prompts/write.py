"""Reads the workloads, and writes their requests as token ids, split three ways."""

import hashlib
import pickle
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from hvd.base.errors import HVDError
from hvd_train.common.config import SPLITS, Config, Split
from hvd_train.common.progress import note
from hvd_train.common.tables import PROMPTS
from hvd_train.prompts.encoding import EncodedConversation, encode_workload
from hvd_train.prompts.splitting import Groups, choose_splits
from hvd_train.prompts.summary import Summary
from hvd_train.prompts.turns import TurnEncoder

# A file ends with the conversation that reaches either of these.
_ROWS_PER_FILE = 20_000
_TOKENS_PER_FILE = 2_000_000
_ROWS_PER_GROUP = 1024

Rows = list[dict[str, Any]]


def write_prompts(
    config: Config, folder: Path, only_split: Split | None = None, needs_every_split: bool = True
) -> None:
    """Without `needs_every_split`, any split but the test split may be empty."""
    summary, groups = Summary(), Groups()
    folder.mkdir(parents=True, exist_ok=True)
    # A group's side is known only once all are read. Until then the tokens wait on disk.
    with tempfile.TemporaryFile(dir=folder) as spool:
        needs_times = config.prompts.split_by == "time" and not only_split
        count, starts = _encode_into(spool, config, groups, summary, needs_times)
        splits = dict.fromkeys(starts, only_split or "test")
        if not only_split:
            summary.split_by, splits = choose_splits(starts, config.prompts, needs_every_split)
        spool.seek(0)
        tally = _Tally(summary)
        conversations = (pickle.load(spool) for _ in range(count))
        _write_files(folder, _rows(conversations, config, groups, splits, tally))

    for split in SPLITS if needs_every_split and not only_split else [only_split or "test"]:
        if not tally.calls[split]:
            raise HVDError(
                f"Too little data: {len(splits)} distinct conversations or groups leave the "
                f"{split} split empty; add prompts (50 or more work well), or change prompts.seed."
            )
    tally.finish()
    summary.write(folder)


class _Tally:
    """Fills in the summary from the conversations that are written."""

    def __init__(self, summary: Summary) -> None:
        self.calls: Counter[str] = Counter()
        self._summary = summary
        self._groups: set[str] = set()
        self._outputs: dict[Split, Counter[int]] = {split: Counter() for split in SPLITS}

    def add(self, conversation: EncodedConversation, group: str, split: Split) -> None:
        self.calls[split] += len(conversation.turns)
        self._groups.add(group)
        self._summary.formats += conversation.formats
        self._summary.images += conversation.images
        for turn in conversation.turns:
            self._summary.prompt_tokens += turn.shared_prefix + len(turn.prompt_ids)
            if turn.logged_ids is not None:
                self._summary.output_tokens += len(turn.logged_ids)
                self._outputs[split][hash(turn.logged_ids.tobytes())] += 1

    def finish(self) -> None:
        summary, calls, outputs = self._summary, self.calls, self._outputs
        summary.calls, summary.sessions = calls.total(), len(self._groups)
        seen = sum(count for output, count in outputs["test"].items() if output in outputs["train"])
        summary.test_outputs_in_training = seen
        note("prompts: " + ", ".join(f"{calls[split]} {split}" for split in SPLITS if calls[split]))
        if summary.images:
            note(f"prompts: {summary.images} images were replaced by the text [image]")
        if seen:
            note(
                f"Warning: {seen} of {calls['test']} test outputs also stand in the training data. "
                "Unless your traffic repeats itself as much, the results will be too good."
            )


def _encode_into(
    spool: IO[bytes], config: Config, groups: Groups, summary: Summary, needs_times: bool
) -> tuple[int, dict[str, float | None]]:
    """The number of conversations, and the time at which each group began."""
    encoder = TurnEncoder.for_target(config)
    began: list[tuple[str, float | None]] = []
    for name in config.prompts.workloads:
        for conversation in encode_workload(name, config, encoder, groups, summary):
            pickle.dump(conversation, spool)
            began.append((conversation.group, _earliest(turn.time for turn in conversation.turns)))
            if needs_times and began[-1][1] is None:
                raise HVDError(
                    "A split by time needs a time on every row; name the column in "
                    f"prompts.workloads.{name}.time."
                )
    starts: dict[str, float | None] = {}
    for group, time in began:
        group = groups.final(group)
        starts[group] = _earliest([time, starts.get(group)])
    return len(began), starts


def _earliest(times: Iterable[float | None]) -> float | None:
    return min((time for time in times if time is not None), default=None)


def _rows(
    conversations: Iterable[EncodedConversation],
    config: Config,
    groups: Groups,
    splits: dict[str, Split],
    tally: _Tally,
) -> Iterator[Rows]:
    repeats: Counter[str] = Counter()
    for conversation in conversations:
        group = groups.final(conversation.group)
        # Named by content, so that adding or reordering rows renames nothing.
        content = hashlib.sha256()
        for turn in conversation.turns:
            content.update(turn.prompt_ids.tobytes())
            content.update(b"" if turn.logged_ids is None else turn.logged_ids.tobytes())
        name = f"{conversation.workload}/{content.hexdigest()[:16]}"
        repeats[name] += 1
        if repeats[name] > 1:
            name += f"~{repeats[name]}"
        if splits[group] == "train" or conversation.workload not in config.prompts.train_only:
            tally.add(conversation, group, splits[group])
            labels = {"workload": conversation.workload, "split": splits[group], "group": group}
            yield [
                {
                    "id": f"{name}/{number}",
                    "conversation": name,
                    "turn": number,
                    "owner": conversation.owner,
                }
                | labels
                | vars(turn)
                for number, turn in enumerate(conversation.turns)
            ]


def _write_files(folder: Path, conversations: Iterator[Rows]) -> None:
    number = 0
    while rows := _one_file(conversations):
        PROMPTS.write(folder / f"{number:05}.parquet", rows, _ROWS_PER_GROUP)
        number += 1


def _one_file(conversations: Iterator[Rows]) -> Rows:
    rows: Rows = []
    tokens = 0
    for turns in conversations:
        rows += turns
        lists = (turn[name] for turn in turns for name in ("prompt_ids", "logged_ids"))
        tokens += sum(len(ids) for ids in lists if ids is not None)
        if len(rows) >= _ROWS_PER_FILE or tokens >= _TOKENS_PER_FILE:
            break
    return rows
