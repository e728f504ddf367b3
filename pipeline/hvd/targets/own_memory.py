"""Sessions in which each row has memory of its own, so that it takes room by its own length."""

from collections.abc import Callable, Sequence

from torch import Tensor

from hvd.targets.interface import Prefix
from hvd.targets.slots import KeysAndValues, ResumableSession


class OwnMemorySession(ResumableSession):
    """A row's memory is [layers, 2 * kv_heads, tokens, dim]. No pass reads past a block's end."""

    def __init__(self, rows: int, tokens: int, new_memory: Callable[[int], Tensor]) -> None:
        super().__init__(rows)
        self._new_memory = new_memory
        self._memories = [new_memory(0)] * rows
        self._expected = [tokens] * rows

    def restart(self, row: int) -> None:
        self._memories[row], self.lengths[row] = self._new_memory(0), 0

    def prefix(self, row: int) -> Prefix:
        return Prefix(self._memories[row], self.lengths[row])

    def expect(self, row: int, tokens: int) -> None:
        self._expected[row] = tokens
        if self.lengths[row] and tokens > self._memories[row].shape[2]:
            self._move(row, tokens)

    def resume(self, row: int, prefix: Prefix) -> None:
        self._memories[row], self.lengths[row] = prefix.memory, prefix.length
        if prefix.is_shared or self._expected[row] > prefix.memory.shape[2]:
            self._move(row, max(prefix.length, self._expected[row]))

    def _memory_of(self, row: int) -> Sequence[Tensor]:
        return [self._memories[row]]

    def _reserve(self, row: int, tokens: int, like: KeysAndValues) -> None:
        self._room(row, tokens)

    def _room(self, row: int, more: int) -> Tensor:
        """The row's memory, with room for so many more tokens."""
        room, needed = self._memories[row].shape[2], self.lengths[row] + more
        if needed > room:
            self._move(row, max(needed, self._expected[row], room * 3 // 2))
        return self._memories[row]

    def _move(self, row: int, room: int) -> None:
        new, length = self._new_memory(room), self.lengths[row]
        new[:, :, :length] = self._memories[row][:, :, :length]
        self._memories[row] = new
