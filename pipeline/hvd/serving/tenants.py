"""Gives each request of a server the tenant that its cache salt names."""

import tempfile
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hvd.base.settings import CacheSettings
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.retrieval.store import KeyedTokens
from hvd.cache.successors import Successors
from hvd.engine.tenant import Tenant
from hvd.serving.step import BatchRow

_MOST_ROOM = 2**23  # tokens; the memory for them is not touched until they come
# Clients choose their salts, so these bound the memory of all salts and a step's time for new ones.
MOST_SALTS = 32
_TOKENS_PER_SALT = 2**17
_BUNDLED_TOKENS_PER_SALT = 2**13
_NEW_SALTS_PER_STEP = 4


class Tenants:
    def __init__(
        self,
        settings: CacheSettings,
        bundled: WarmCache,
        first: WarmCache,
        remember: bool,
        several_keys: bool,
    ) -> None:
        """Requests without a salt start from `first`, and each salt from a part of `bundled`."""
        room = min(settings.max_tokens * 9 // 8, _MOST_ROOM)
        self.unsalted = Tenant(settings, first, remember and not several_keys, room)
        self._remember = remember
        most_tokens = min(settings.max_tokens, _TOKENS_PER_SALT)
        self._salt_settings = settings.model_copy(update={"max_tokens": most_tokens})
        start = _newest_part(bundled, _BUNDLED_TOKENS_PER_SALT)
        self._salt_start = replace(start, successors=Successors.empty(0))
        self._salt_table = _SharedTable(bundled.successors)
        self._forgetful = self.unsalted
        if self.unsalted.learns:
            self._forgetful = Tenant(self._salt_settings, start, learns=False)
        self._by_salt = OrderedDict[str, Tenant]()  # the least recently used comes first
        self._by_request: dict[str, Tenant] = {}
        self._new_salts = 0  # in this step

    def begin_step(self, rows: Iterable[BatchRow]) -> None:
        self._new_salts, gained = 0, Counter({self.unsalted: 0})
        for row in rows:
            gained[self._by_request.get(row.name, self.unsalted)] += row.gained
        for tenant, tokens in gained.items():
            tenant.cache.rebuild_some(tokens)

    def enter(self, name: str, salt: str | None) -> Tenant:
        """A request whose salt finds no room gets a tenant that remembers nothing."""
        tenant = self.unsalted
        if salt and self._remember:
            tenant = self._tenant_of(salt) or self._forgetful
        self._by_request[name] = tenant
        return tenant

    def leave(self, name: str) -> Tenant | None:
        return self._by_request.pop(name, None)

    def _tenant_of(self, salt: str) -> Tenant | None:
        if salt not in self._by_salt:
            if self._new_salts == _NEW_SALTS_PER_STEP or not self._make_room():
                return None
            self._new_salts += 1
            tenant = Tenant(self._salt_settings, self._salt_start)
            tenant.learned.successors = self._salt_table.private_copy()
            self._by_salt[salt] = tenant
        self._by_salt.move_to_end(salt)
        return self._by_salt[salt]

    def _make_room(self) -> bool:
        """A salt with a running request is never forgotten."""
        if len(self._by_salt) == MOST_SALTS:
            busy = set(self._by_request.values())
            if idle := next((salt for salt, it in self._by_salt.items() if it not in busy), None):
                del self._by_salt[idle]
        return len(self._by_salt) < MOST_SALTS


class _SharedTable:
    """Copying a whole table would stall a step, so the system copies each page that is written."""

    def __init__(self, table: Successors) -> None:
        self._shape, self._file = table.ids.shape, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.writelines(part.tobytes() for part in table)
        self._file.flush()

    def private_copy(self) -> Successors:
        both = np.asarray(np.memmap(self._file, np.int32, "c", shape=(2, *self._shape)))
        return Successors(both[0], both[1].view(np.float32))


def _newest_part(warm: WarmCache, tokens: int) -> WarmCache:
    """It has no states, since a server does not retrieve."""
    outputs = []
    for output in reversed(warm.outputs):
        if tokens <= 0:
            break
        outputs.append(output[:tokens])
        tokens -= len(output)
    return replace(warm, outputs=outputs[::-1], states=KeyedTokens.joined())
