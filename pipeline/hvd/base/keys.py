"""How logs, bundles and saved caches name an API key."""

import hashlib
from functools import cache

_SALT = b"hvd api key"  # fixed, so that every server and every run name a key alike


@cache
def key_digest(key: str) -> str:
    """It is slow on purpose: a bundle gets passed around, and people choose short keys."""
    return hashlib.scrypt(key.encode(), salt=_SALT, n=2**14, r=8, p=1, dklen=16).hex()
