"""Receives and decodes the bodies of requests, within one budget for all of them."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from hvd.base.errors import first_line
from hvd.base.text import whole_characters
from hvd.serving.builtin.errors import ApiError

MOST_VALUES = 1_000_000
MOST_CONTAINERS = 100_000  # objects and lists
MOST_KEYS = 20_000  # of one object
MOST_DEPTH = 200

_LEAST_BUDGET, _BODIES_IN_BUDGET = 128_000_000, 8
_CONNECTION_BYTES = 65_536  # about what the buffers of a request hold
_VALUE_BYTES, _CONTAINER_BYTES = 40, 500  # about what each takes once it is decoded and checked
_SILENT_SECONDS = 60.0
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_NESTING = np.zeros(256, np.int8)
_NESTING[list(b"[{")], _NESTING[list(b"]}")] = 1, -1


class Share:
    """What one request holds of the budget, from its first byte until its response has ended."""

    def __init__(self) -> None:
        self.size = 0
        self.deadline: asyncio.Timeout | None = None  # while its body arrives


class Bodies:
    """It is used in the event loop alone."""

    def __init__(self, most_mb: float) -> None:
        self._most_mb = most_mb
        self._budget = max(_LEAST_BUDGET, _BODIES_IN_BUDGET * most_mb * 1e6)
        self._shares: set[Share] = set()
        self._used = 0

    async def receive(self, share: Share, pieces: AsyncIterator[bytes], announced: int) -> bytes:
        self._check_size(announced)
        self._shares.add(share)
        received, size, now = [], 0, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(_SILENT_SECONDS) as share.deadline:
                self.grow(share, _CONNECTION_BYTES)
                async for piece in pieces:
                    self._check_size(size := size + len(piece))
                    self.grow(share, len(piece))
                    received.append(piece)
                    share.deadline.reschedule(now() + _SILENT_SECONDS)
        except TimeoutError:
            if share not in self._shares:
                raise _no_room() from None
            message = f"The body stopped arriving for {_SILENT_SECONDS:g} seconds."
            raise ApiError(message, None, 408, "body_timeout") from None
        finally:
            share.deadline = None
        return b"".join(received)

    def grow(self, share: Share, size: int) -> None:
        """The largest body that is still arriving gives way, so stalled ones block nobody."""
        while share in self._shares and self._used + size > self._budget:
            arriving = (it for it in self._shares if it.deadline and it is not share)
            largest = max(arriving, key=lambda it: it.size, default=share)
            if not largest.deadline or largest.size < share.size + size:
                largest = share
            elif not largest.deadline.expired():
                largest.deadline.reschedule(0)
            self.release(largest)
        if share not in self._shares:
            raise _no_room()
        share.size, self._used = share.size + size, self._used + size

    def release(self, share: Share) -> None:
        self._shares.discard(share)
        share.size, self._used = 0, self._used - share.size

    def _check_size(self, size: int) -> None:
        if size > self._most_mb * 1e6:
            raise _too_large(f"is larger than {self._most_mb:g} MB")


def decoded_size(data: bytes) -> int:
    """Estimates it, and checks the limits, without making the values."""
    if data.count(b'"') - data.count(b'\\"') > 4 * MOST_VALUES:
        raise _too_large(f"has over {MOST_VALUES:,} values")
    skeleton = _STRING.sub(b"", data)
    containers = skeleton.count(b"[") + skeleton.count(b"{")
    values = containers + skeleton.count(b",")
    if values > MOST_VALUES:
        raise _too_large(f"has over {MOST_VALUES:,} values")
    if containers > MOST_CONTAINERS:
        raise _too_large(f"has over {MOST_CONTAINERS:,} objects and lists")
    steps = _NESTING[np.frombuffer(skeleton, np.uint8)]
    if steps[steps != 0].cumsum(dtype=np.int32).max(initial=0) > MOST_DEPTH:
        raise ApiError(f"The body is not JSON of {MOST_DEPTH} levels or fewer; flatten it.")
    return _VALUE_BYTES * values + _CONTAINER_BYTES * containers


def decode(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data, object_hook=_within_limit)
    except ApiError:
        raise
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not JSON ({first_line(error)}).") from None
    if not isinstance(fields, dict):
        raise ApiError("The body is not a JSON object.")
    if _SURROGATE.search(data):
        return dict(json.loads(whole_characters(json.dumps(fields, ensure_ascii=False))))
    return fields


def _within_limit(fields: dict[str, Any]) -> dict[str, Any]:
    if len(fields) > MOST_KEYS:
        raise _too_large(f"has an object of over {MOST_KEYS:,} keys")
    return fields


def _too_large(how: str) -> ApiError:
    return ApiError(f"The body {how}.", None, 413, "body_too_large")


def _no_room() -> ApiError:
    message = "The bodies of other requests fill the memory that is set aside; try again soon."
    return ApiError(message, None, 429, "queue_full")
