"""The HTTP routes, with the checks that come before any work."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.calls import Call, Delta
from hvd.serving.builtin.errors import ApiError
from hvd.serving.builtin.preparation import prepare_choices
from hvd.serving.builtin.protocol import Body, ChatBody, CompletionBody
from hvd.serving.builtin.responses import ResponseWriter
from hvd.serving.builtin.scheduler import Scheduler
from hvd.serving.builtin.settings import ServerSettings

_FOREIGN_PAGE = re.compile(r"null$|https?://(?!(localhost|127\.0\.0\.1|\[::1\])(:\d+)?$)")


def make_app(settings: ServerSettings, backend: Backend, scheduler: Scheduler) -> FastAPI:
    routes = _Routes(settings, backend, scheduler)
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], _error_response),
    )
    if settings.api_key:
        app.add_middleware(
            CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"]
        )
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.complete)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


class _Routes:
    def __init__(self, settings: ServerSettings, backend: Backend, scheduler: Scheduler) -> None:
        self._settings, self._backend, self._scheduler = settings, backend, scheduler
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self._card = {
            "id": backend.names[0],
            "object": "model",
            "created": int(time.time()),
            "owned_by": "hvd",
            "max_model_len": backend.context_limit,
        }

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def models(self, request: Request) -> Response:
        self._authorise(request)
        return _json({"object": "list", "data": [self._card]})

    async def model(self, request: Request, name: str) -> Response:
        self._authorise(request)
        self._backend.check_name(name)
        return _json(self._card)

    async def health(self) -> Response:
        return _json({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(
            prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    def _authorise(self, request: Request) -> str | None:
        """Returns the API key. Without keys, any web page could otherwise call a local server."""
        if not self._settings.api_key:
            if _FOREIGN_PAGE.match(request.headers.get("origin", "")):
                raise ApiError("Web pages may only call a server with --api-key.", status=403)
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        for key in self._settings.api_key if scheme.lower() == "bearer" else ():
            if secrets.compare_digest(key.encode(), given.strip().encode()):
                return key
        raise ApiError("The API key is missing or wrong.", None, 401, "invalid_api_key")

    async def _read(self, request: Request) -> bytes:
        most, data = self._settings.max_body_mb, bytearray()

        def check(size: int) -> None:
            if size > most * 1e6:
                raise ApiError(f"The body is larger than {most:g} MB.", None, 413, "body_too_large")

        check(int(request.headers.get("content-length", 0)))
        with suppress(ClientDisconnect):
            async for piece in request.stream():
                data += piece
                check(len(data))
        return bytes(data)

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        key = self._authorise(request)
        self._scheduler.check_room()
        data = await self._read(request)
        loop, deltas = asyncio.get_running_loop(), asyncio.Queue[Delta | None]()

        def deliver(delta: Delta | None) -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(deltas.put_nowait, delta)

        def prepare() -> Call:
            body = kind.read(data)
            self._scheduler.check_room(body.n * len(getattr(body, "prompt", [""])))
            session = request.headers.get("x-session-id") or body.session
            return Call(body, prepare_choices(body, self._backend), key, session, deliver)

        self._scheduler.submit(call := await run_in_threadpool(prepare))
        self._watchers.add(
            watcher := asyncio.create_task(self._cancel_at_disconnect(request, call))
        )
        watcher.add_done_callback(self._watchers.discard)
        writer = ResponseWriter(call, self._backend)
        if call.body.stream:
            return StreamingResponse(_events(call, writer, deltas), media_type="text/event-stream")
        await deltas.get()
        if call.error:
            raise call.error
        return _json(writer.whole())

    async def _cancel_at_disconnect(self, request: Request, call: Call) -> None:
        """uvicorn reports the end of the response as a disconnect too."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(call)


async def _events(
    call: Call, writer: ResponseWriter, deltas: asyncio.Queue[Delta | None]
) -> AsyncIterator[str]:
    def written(chunks: Iterable[Any]) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    yield written(writer.first_chunks())
    while delta := await deltas.get():
        yield written(writer.chunks(delta))
    yield (
        written([call.error.as_json()] if call.error else writer.last_chunks()) + "data: [DONE]\n\n"
    )


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{request.method} {request.url.path}: {error.detail}.", None, error.status_code
        )
    elif not isinstance(error, ApiError):
        error = ApiError.of(error)
    response = _json(error.as_json(), error.status)
    if error.status == 429:
        response.headers["retry-after"] = "1"
    return response


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, since a client's text may hold half a surrogate pair."""
    return Response(json.dumps(value), status, media_type="application/json")
