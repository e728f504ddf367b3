"""Gives each running request a row, and fills it with what is known of its prompt."""

from collections.abc import Sequence

import numpy as np

from hvd.drafters.interface import Drafter, Drafting, Prefixes
from hvd.engine.prefix_cache import Conversation, PrefixCache, cut, reusable
from hvd.engine.tenant import Tenant
from hvd.requests.request import Request
from hvd.targets.interface import Target
from hvd.targets.slots import MOST_UNSEEN, ResumableSession, prefix_of, restart_from

_WORTH_WAITING_FOR = 64  # tokens of a prompt that another request is about to read


class Rows:
    """The sessions of the target and of the drafter. They live as long as any request runs."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        taps: Sequence[int],
        tenant: Tenant,
        cache: PrefixCache,
        count: int,
        expected: int,
    ) -> None:
        self.count, self._tenant, self._cache = count, tenant, cache
        self.requests: dict[int, Request] = {}  # by row, oldest first
        # Rows are padded to a short new prompt.
        self.target = target.open(count, expected + (MOST_UNSEEN if count > 1 else 0), taps)
        self.drafting: Drafting | None = None
        if drafter:
            self.drafting = drafter.open(count, tenant.learned.successors, tenant.learned.learns)
        self._remembers = tenant.learns and isinstance(self.target, ResumableSession)

    def unread(self, row: int) -> int:
        """Of the tokens before its last."""
        return len(self.requests[row].tokens) - 1 - self.target.lengths[row]

    def prefixes(self, row: int) -> Prefixes:
        return [
            prefix_of(self.target, row),
            *(self.drafting.prefixes(row) if self.drafting else ()),
        ]

    def known_prefixes(self, prompt: Sequence[int], may_wait: bool) -> Prefixes | None:
        """From a kept conversation or a running request. None if much more is about to be read."""
        if not self._remembers:
            return ()
        ids, lengths = np.array(prompt), self.target.lengths
        length, kept = self._cache.find(self._tenant, ids)
        alike = {row: reusable(other.tokens, ids) for row, other in self.requests.items()}
        ready = {row: min(alike[row], lengths[row]) for row in alike}
        most = max([length, *ready.values()])
        if may_wait and max(alike.values(), default=0) >= most + _WORTH_WAITING_FOR:
            return None
        if most > length:
            return cut(self.prefixes(max(ready, key=ready.__getitem__)), most, is_shared=True)
        return self._cache.take(self._tenant, kept, length) if kept and length else ()

    def start(self, request: Request, prefixes: Prefixes, expected: int) -> int:
        """Returns its row."""
        row = min(set(range(self.count)) - self.requests.keys())
        restart_from(self.target, row, prefixes[0] if prefixes else None, expected)
        if self.drafting:
            self.drafting.start(row, prefixes[1:] if self.target.lengths[row] else ())
        self.requests[row] = request
        return row

    def end(self, row: int, keeps: bool) -> None:
        request, length = self.requests.pop(row), self.target.lengths[row]
        if keeps and self._remembers and length:
            tokens, prompt = request.tokens, len(request.tokens) - len(request.output)
            kept = Conversation(np.array(tokens[: length + 1]), prompt, self.prefixes(row))
            self._cache.keep(self._tenant, kept)

    def next_chunks(self, tokens: int) -> dict[int, int]:
        """How much of its prompt each row reads next, so that all read so many tokens at most.

        Short prompts go first, but the oldest always has a quarter.
        """
        unread = {row: count for row in self.requests if (count := self.unread(row))}
        shares = dict.fromkeys(unread, 0)
        for row in list(unread)[:1]:
            shares[row] = min(unread[row], tokens // 4)
        for row in sorted(unread, key=unread.__getitem__):
            shares[row] = min(unread[row], shares[row] + tokens - sum(shares.values()))
        return shares
