"""What the routes need of an API."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.calls import Call, Delta
from hvd.serving.builtin.server_request import ServerRequest

Json = dict[str, Any]


class Writer(Protocol):
    """Writes one call's response, whole or as server-sent events."""

    def whole(self) -> Json: ...

    def first_events(self) -> Iterator[str]: ...

    def events(self, delta: Delta) -> Iterator[str]: ...

    def last_events(self) -> Iterator[str]:
        """They hold the call's error, if it has one."""


# An API reads a body. It returns the request, and a way to answer in the form that was asked for.
Api = Callable[[Json], tuple[ServerRequest, Callable[[Call, Backend], Writer]]]
