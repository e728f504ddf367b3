"""Verification on the lean model, in torch."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from hvd.base.transfers import to_device
from hvd.targets.interface import Block, Drafts, Scores, Session
from hvd.targets.lean.model import LeanModel
from hvd.targets.lean.stores import in_own_memories
from hvd.targets.own_memory import OwnMemorySession
from hvd.targets.slots import by_row, tree_rows


class LeanTarget:
    drafts = Drafts.TREES
    batches = True

    def __init__(self, model: LeanModel) -> None:
        self.model = model
        self.device = model.device

    def open(self, rows: int, tokens: int, taps: Sequence[int] = ()) -> Session:
        return LeanSession(self, rows, tokens, taps)

    def new_memory(self, tokens: int) -> Tensor:
        return self.model.new_memory(1, tokens)[:, 0]


class LeanSession(OwnMemorySession):
    def __init__(self, target: LeanTarget, rows: int, tokens: int, taps: Sequence[int]) -> None:
        super().__init__(rows, tokens, target.new_memory)
        self._model = target.model
        self._taps = taps

    def _score(self, blocks: Mapping[int, Block]) -> dict[int, Scores]:
        memories = [self._room(row, len(block)) for row, block in blocks.items()]
        starts = [self.lengths[row] for row in blocks]
        return score_eagerly(self._model, blocks, starts, memories, self._taps)


def score_eagerly(
    model: LeanModel,
    blocks: Mapping[int, Block],
    starts: Sequence[int],
    memories: Sequence[Tensor],
    taps: Sequence[int],
) -> dict[int, Scores]:
    """All blocks share the projections, without padding."""
    each = list(blocks.values())
    tokens = [token for block in each for token in block.tokens]
    positions = [at + depth for it, at in zip(each, starts, strict=True) for depth in it.depths]
    ids, places = to_device([tokens, positions], model.device)
    hidden, tapped = model.run(
        ids, places, in_own_memories(memories, model.heads, each, starts), taps
    )
    return by_row(model.logits(tree_rows(hidden, blocks)), tapped, blocks)
