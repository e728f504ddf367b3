"""The one table of the kinds of drafter."""

from collections.abc import Callable

from hvd.base.settings import DraftSettings
from hvd.drafters.block.kind import BlockKind
from hvd.drafters.draft_model import DraftModelKind
from hvd.drafters.eagle3.kind import Eagle3Kind
from hvd.drafters.interface import DrafterKind
from hvd.drafters.recycling import RecyclingKind

# Each gives None unless the settings name a drafter of its kind. Any other name is a draft model.
KINDS: tuple[Callable[[DraftSettings], DrafterKind | None], ...] = (
    RecyclingKind.read,
    BlockKind.read,
    Eagle3Kind.read,
    DraftModelKind.read,
)


def find_drafter(settings: DraftSettings) -> DrafterKind:
    return next(kind for read in KINDS if (kind := read(settings)))
