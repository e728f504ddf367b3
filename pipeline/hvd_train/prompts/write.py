"""Reads the workloads, and writes their requests as token ids, split three ways."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvd.base.errors import HVDError
from hvd.requests.chat import Chat
from hvd.targets.loading import context_limit
from hvd_train.common.config import SPLITS, Config, PromptsConfig, Split
from hvd_train.common.progress import note, progress
from hvd_train.common.tables import PROMPTS
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.prompts.splitting import Groups, hash_split, time_splits
from hvd_train.prompts.turns import Turn, TurnEncoder
from hvd_train.workloads.conversation import BadRow
from hvd_train.workloads.reading import read_workload

_BAD_ROWS_NAMED = 10
_ROWS_PER_FILE = 20_000


@dataclass(frozen=True)
class _Encoded:
    workload: str
    group: str
    time: float | None
    turns: list[Turn]


def prompt_limit(config: Config) -> int:
    """A prompt must leave room for the answer. Logs are only replayed, so they have no limit."""
    if config.is_logged:
        return sys.maxsize
    context = context_limit(target_config(config.target))
    if config.traces.max_new_tokens >= context:
        raise HVDError(
            f"traces.max_new_tokens leaves no room in the model's context of {context}; lower it."
        )
    return min(config.prompts.max_tokens or context, context - config.traces.max_new_tokens)


def write_prompts(config: Config, folder: Path, only_split: Split | None = None) -> None:
    chat = Chat(target_tokenizer(config.target), config.prompts.template_options)
    encoder = TurnEncoder(chat, prompt_limit(config), config.is_logged)
    groups = Groups()
    encoded = [
        conversation
        for name in config.prompts.workloads
        for conversation in _read(name, config.prompts, encoder, groups)
    ]
    names = [groups.final(conversation.group) for conversation in encoded]
    splits = _splits(encoded, names, config.prompts, only_split)

    rows = [
        row
        for row in _rows(encoded, names, splits)
        if row["split"] == "train" or row["workload"] not in config.prompts.train_only
    ]
    counts = Counter(row["split"] for row in rows)
    for split in [only_split] if only_split else SPLITS:
        if not counts[split]:
            raise HVDError(
                f"Too little data: {len(splits)} distinct conversations or groups leave the "
                f"{split} split empty; add prompts (50 or more work well), or change prompts.seed."
            )
    for number, first in enumerate(range(0, len(rows), _ROWS_PER_FILE)):
        PROMPTS.write(folder / f"{number:05}.parquet", rows[first : first + _ROWS_PER_FILE])
    note("prompts: " + ", ".join(f"{counts[split]} {split}" for split in SPLITS if counts[split]))


def _read(
    name: str, config: PromptsConfig, encoder: TurnEncoder, groups: Groups
) -> Iterator[_Encoded]:
    wanted: dict[Split, int] = {
        split: config.per_workload.get(split, sys.maxsize) for split in SPLITS
    }
    if name in config.train_only:
        wanted["validation"] = wanted["test"] = 0
    bad_rows: list[str] = []
    usable = 0
    with progress(f"prompts ({name})", None) as advance:
        for row in read_workload(config.workloads[name], config.root):
            advance(1)
            problem = row.reason if isinstance(row, BadRow) else None
            if not isinstance(row, BadRow):
                group = groups.add(row)
                split = hash_split(group, config)
                if wanted[split] == 0:
                    continue
                turns, problem = encoder.encode(row)
                if turns:
                    wanted[split] -= 1
                    usable += 1
                    yield _Encoded(name, group, row.time, turns)
            if problem:
                bad_rows.append(f"{row.source}: {problem}")
                if config.strict:
                    raise HVDError(f"{bad_rows[0].rstrip('.')} (prompts.strict is on).")
            if not any(wanted.values()):
                break
    if not usable:
        cause = f"the first of {len(bad_rows)} bad rows is {bad_rows[0]}" if bad_rows else None
        raise HVDError(f"The workload {name} has no usable prompt: {cause or 'it is empty.'}")
    for bad_row in bad_rows[:_BAD_ROWS_NAMED]:
        note(f"Skipped {bad_row}")
    if bad_rows:
        note(f"prompts ({name}): {len(bad_rows)} bad rows skipped, wholly or from a later turn on")


def _splits(
    encoded: list[_Encoded], groups: list[str], config: PromptsConfig, only_split: Split | None
) -> dict[str, Split]:
    if only_split:
        return dict.fromkeys(groups, only_split)
    if config.split_by == "hash":
        return {group: hash_split(group, config) for group in groups}
    starts: dict[str, float] = {}
    for conversation, group in zip(encoded, groups, strict=True):
        if conversation.time is None:
            raise HVDError(
                "A split by time needs a time on every row; name the column in "
                f"prompts.workloads.{conversation.workload}.time."
            )
        starts[group] = min(conversation.time, starts.get(group, conversation.time))
    return time_splits(starts, config)


def _rows(
    encoded: list[_Encoded], groups: list[str], splits: dict[str, Split]
) -> Iterator[dict[str, Any]]:
    repeats: Counter[str] = Counter()
    for conversation, group in zip(encoded, groups, strict=True):
        # Named by content, so that adding or reordering rows renames nothing.
        content = hashlib.sha256()
        for turn in conversation.turns:
            content.update(turn.prompt_ids.tobytes())
            content.update(b"" if turn.logged_ids is None else turn.logged_ids.tobytes())
        name = f"{conversation.workload}/{content.hexdigest()[:16]}"
        repeats[name] += 1
        if repeats[name] > 1:
            name += f"~{repeats[name]}"
        for number, turn in enumerate(conversation.turns):
            yield {
                "id": f"{name}/{number}",
                "workload": conversation.workload,
                "split": splits[group],
                "group": group,
                "conversation": name,
                "turn": number,
                "time": conversation.time,
                **vars(turn),
            }
