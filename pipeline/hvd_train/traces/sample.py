"""Chooses the calls that get traces, so that the later stages' work and memory are bounded."""

from collections import Counter, defaultdict
from pathlib import Path

from hvd_train.common.config import Config
from hvd_train.common.corpus import PromptRow, only_requests, read_requests, stream_requests
from hvd_train.common.files import unit_hash
from hvd_train.common.progress import note

_PROMPT_TOKENS_PER_TOKEN = 20  # indexing a prompt costs far less than replaying an output
_SHARES = {"train": 0.8, "validation": 0.08, "test": 0.12}  # scoring a token costs far more
_LEAST_SESSIONS = 10  # in each split's sample, so that no long one fills it


def sampled_requests(config: Config, output: Path) -> list[PromptRow]:
    """Each split's latest sessions, or without times an even sample.

    A long session gives a run of calls from a random place, since its start is not typical of it.
    """
    if (budget := config.traces.sample_tokens) is None:
        return read_requests(output)

    def size(row: PromptRow) -> float:
        answer = len(row.logged_ids) or config.traces.max_new_tokens
        return answer + len(row.prompt_ids) / _PROMPT_TOKENS_PER_TOKEN

    sizes, splits = defaultdict[str, float](float), defaultdict[str, float](float)
    places: dict[str, tuple[float, str, str]] = {}  # a group's name is a hash, and so a shuffle
    for row in stream_requests(output):
        sizes[row.group] += size(row)
        splits[row.split] += size(row)
        places.setdefault(row.group, (row.time or 0, row.group, row.split))
    budgets = {it: budget * share for it, share in _SHARES.items() if splits[it] > budget * share}
    if not budgets:
        return read_requests(output)
    sessions = Counter(split for _, _, split in places.values())
    sharing = {split: min(sessions[split], _LEAST_SESSIONS) for split in budgets}
    allowed = dict(sizes)
    for _, group, split in sorted(places.values(), reverse=True):
        if split in budgets:
            allowed[group] = min(sizes[group], budgets[split] / max(1, sharing[split]))
            budgets[split] -= allowed[group]
            sharing[split] -= 1
    before = {group: unit_hash(group) * (sizes[group] - allowed[group]) for group in sizes}
    ids = set()
    for row in stream_requests(output):
        before[row.group] -= size(row)
        if before[row.group] < 0 < allowed[row.group]:
            allowed[row.group] -= size(row)
            ids.add(row.id)
    note(f"traces: a sample of {len(ids)} calls goes on; traces.sample_tokens sets its size")
    return list(only_requests(stream_requests(output), ids))
