"""Decides which conversations stay together, and on which side of the split."""

from collections.abc import Mapping

from hvd.base.files import digest
from hvd_train.common.config import PromptsConfig, Split
from hvd_train.common.files import unit_hash
from hvd_train.workloads.conversation import Conversation


def split_at(place: float, config: PromptsConfig) -> Split:
    if place >= 1 - config.test_share:
        return "test"
    return "validation" if place >= 1 - config.test_share - config.validation_share else "train"


def hash_split(group: str, config: PromptsConfig) -> Split:
    return split_at(unit_hash(config.seed, group), config)


def time_splits(starts: Mapping[str, float], config: PromptsConfig) -> dict[str, Split]:
    """The groups that began last are the test set."""
    ordered = sorted(starts, key=lambda group: (starts[group], group))
    places = {group: (rank + 0.5) / len(ordered) for rank, group in enumerate(ordered)}
    return {group: split_at(place, config) for group, place in places.items()}


class Groups:
    """Conversations that open alike, or that the workload groups, end in one group.

    Duplicates open alike, and so do the turns of a conversation that is logged a row per request.
    """

    def __init__(self) -> None:
        self._joined_to: dict[str, str] = {}
        self._group_of_opening: dict[str, str] = {}

    def add(self, conversation: Conversation) -> str:
        opening = _opening(conversation)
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


def _opening(conversation: Conversation) -> str:
    """The user's words before the first answer. Case and spacing make no difference."""
    words: list[str] = []
    for message in conversation.messages:
        if message["role"] == "assistant" and words:
            break
        if message["role"] == "user":
            words += message["content"].casefold().split()
    return digest([ascii(words or conversation.messages[0]["content"])])[:16]
