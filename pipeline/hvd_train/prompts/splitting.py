"""Decides which conversations stay together, and on which side of the split."""

from collections.abc import Mapping
from functools import partial

from hvd.base.files import digest
from hvd_train.common.config import SPLITS, PromptsConfig, Split
from hvd_train.common.files import unit_hash
from hvd_train.workloads.conversation import Call, Conversation


def split_at(place: float, config: PromptsConfig) -> Split:
    if place >= 1 - config.test_share:
        return "test"
    return "validation" if place >= 1 - config.test_share - config.validation_share else "train"


_MOST_UNTIMED = 0.1  # of the groups; so few are taken for the oldest


def hash_split(group: str, config: PromptsConfig) -> Split:
    """Sessions that open alike differ only after a ~ in their names, and so share a side."""
    return split_at(unit_hash(config.seed, group.partition("~")[0]), config)


def choose_splits(
    starts: Mapping[str, float | None], config: PromptsConfig, needs_every_split: bool
) -> tuple[str, dict[str, Split]]:
    """How the groups were split, and each one's side. `starts` has the time at which each began."""
    if config.per_workload or config.train_only:  # rows were chosen by these sides
        return "hash", {group: hash_split(group, config) for group in starts}
    if (tested := config.test_share * len(starts)) > (most := config.most_test_sessions or tested):
        names = "test_share", "validation_share"
        config = config.model_copy(update={it: getattr(config, it) * most / tested for it in names})
    by_hash = {group: hash_split(group, config) for group in starts}
    untimed = sum(start is None for start in starts.values())
    if config.split_by != "hash" and untimed <= _MOST_UNTIMED * len(starts):
        by_time = _in_order(sorted(starts, key=lambda group: (starts[group] or 0, group)), config)
        if config.split_by == "time" or not needs_every_split or _fills_all(by_time):
            return "time", by_time
    if _fills_all(by_hash) or (needs_every_split and not any("~" in group for group in starts)):
        return "hash", by_hash
    # There are few groups, or most sessions open alike.
    return "hash", _in_order(sorted(starts, key=partial(unit_hash, config.seed)), config)


def _in_order(groups: list[str], config: PromptsConfig) -> dict[str, Split]:
    """The last groups are the test set, which has at least one."""
    places = {group: (rank + 0.5) / len(groups) for rank, group in enumerate(groups)}
    return {group: split_at(place, config) for group, place in (places | {groups[-1]: 1}).items()}


def _fills_all(splits: Mapping[str, Split]) -> bool:
    return len(set(splits.values())) == len(SPLITS)


class Groups:
    """Conversations that open alike, or that the workload groups, end in one group.

    Duplicates open alike, and so do the turns of a conversation that is logged a row per request.
    Logged calls keep their session as their group.
    """

    def __init__(self) -> None:
        self._joined_to: dict[str, str] = {}
        self._group_of_opening: dict[str, str] = {}

    def add(self, conversation: Conversation) -> str:
        if isinstance(conversation, Call):
            return str(conversation.group)
        opening = conversation.opening
        group = opening if conversation.group is None else digest(conversation.group)[:16]
        # The earlier group keeps its name, and so its side.
        earlier = self.final(self._group_of_opening.setdefault(opening, group))
        if (later := self.final(group)) != earlier:
            self._joined_to[later] = earlier
        return earlier

    def final(self, group: str) -> str:
        """The name that a group has once it has been joined to others."""
        while group in self._joined_to:
            group = self._joined_to[group]
        return group
