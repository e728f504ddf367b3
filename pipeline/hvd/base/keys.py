"""How logs, bundles and saved caches name an API key, and whose text may serve whom."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache

# The owner of a text is the digest of an API key, or one of these two.
PUBLIC = "public"  # synthetic workloads and public datasets
UNKEYED = "unkeyed"  # users' text that names no key

DIGEST_PATTERN = "[0-9a-f]{32}"
_SALT = b"hvd api key"  # fixed, so that every server and every run name a key alike


@cache
def key_digest(key: str) -> str:
    """It is slow on purpose: a bundle gets passed around, and people choose short keys."""
    return hashlib.scrypt(key.encode(), salt=_SALT, n=2**14, r=8, p=1, dklen=16).hex()


def keys_among(owners: Iterable[str]) -> set[str]:
    return set(owners) - {PUBLIC, UNKEYED}


@dataclass(frozen=True)
class Audience:
    """A tenant that may not be entitled to all the text in a bundle."""

    key: str | None = None  # the digest of its API key
    has_neighbours: bool = False  # whether its server has several keys

    def readable(self, owners: Collection[str]) -> frozenset[str]:
        """Those of a bundle's `owners` whose text may draft for this tenant."""
        if self.has_neighbours:
            return frozenset(owners) & {PUBLIC, self.key}
        if len(keys_among(owners)) > 1:
            return frozenset(owners) & {PUBLIC, UNKEYED, self.key}
        return frozenset(owners)
