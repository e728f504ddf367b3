"""The HTTP routes, with the checks that come before any work."""

import asyncio
import json
import re
import secrets
import time
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hvd.serving.builtin.apis import chat, completions
from hvd.serving.builtin.apis.interface import Api, Writer
from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.bodies import Bodies, Share, decode, decoded_size
from hvd.serving.builtin.calls import Call, Delta
from hvd.serving.builtin.errors import ApiError
from hvd.serving.builtin.preparation import Preparer
from hvd.serving.builtin.scheduler import Scheduler
from hvd.serving.builtin.settings import ServerSettings

_FOREIGN_PAGE = re.compile(r"null$|https?://(?!(localhost|127\.0\.0\.1|\[::1\])(:\d+)?$)")
_PREPARING_THREADS = 2  # each may hold a body many times over, and takes time from the model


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
        self._bodies, self._preparer = Bodies(settings.max_body_mb), Preparer(backend)
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS)
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly
        self._card = {
            "id": backend.names[0],
            "object": "model",
            "created": int(time.time()),
            "owned_by": "hvd",
            "max_model_len": backend.context_limit,
        }

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, chat.read)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, completions.read)

    async def models(self, request: Request) -> Response:
        self._authorise(request)
        return _json({"object": "list", "data": [self._card]})

    async def model(self, request: Request, name: str) -> Response:
        self._authorise(request)
        self._backend.check_name(name)
        return _json(self._card)

    async def health(self) -> Response:
        return _json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._authorise(request)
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

    async def _answer(self, request: Request, api: Api) -> Response:
        key, share = self._authorise(request), Share()
        self._scheduler.check_room()
        loop, deltas = asyncio.get_running_loop(), asyncio.Queue[Delta | None]()

        def deliver(delta: Delta | None) -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(deltas.put_nowait, delta)

        with ExitStack() as until_submitted:
            until_submitted.callback(self._bodies.release, share)
            call, writer = await self._read_call(request, share, api, key, deliver)
            self._scheduler.submit(call)
            until_submitted.pop_all()
        watcher = asyncio.create_task(self._end_at_disconnect(request, call, share))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if call.streams:
            return StreamingResponse(_events(writer, deltas), media_type="text/event-stream")
        await deltas.get()
        if call.error:
            raise call.error
        return _json(writer.whole())

    async def _read_call(
        self,
        request: Request,
        share: Share,
        api: Api,
        key: str | None,
        deliver: Callable[[Delta | None], None],
    ) -> tuple[Call, Writer]:
        in_thread, headers = asyncio.get_running_loop().run_in_executor, request.headers
        announced = int(headers.get("content-length", 0))
        try:
            data = await self._bodies.receive(share, request.stream(), announced)
        except ClientDisconnect:
            raise ApiError("The client has left.", status=499) from None
        self._bodies.grow(share, await in_thread(self._threads, decoded_size, data))

        def prepare() -> tuple[Call, Writer]:
            asked, make_writer = api(decode(data))
            asked = replace(asked, session=headers.get("x-session-id") or asked.session)
            self._scheduler.check_room(asked.choice_count)
            call = Call(asked, self._preparer.choices(asked), key, len(data), deliver)
            return call, make_writer(call, self._backend)

        return await in_thread(self._threads, prepare)

    async def _end_at_disconnect(self, request: Request, call: Call, share: Share) -> None:
        """uvicorn reports the end of the response as a disconnect too."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._scheduler.cancel(call)
        self._bodies.release(share)


async def _events(writer: Writer, deltas: asyncio.Queue[Delta | None]) -> AsyncIterator[str]:
    yield "".join(writer.first_events())
    while delta := await deltas.get():
        yield "".join(writer.events(delta))
    yield "".join(writer.last_events())


async def _error_response(request: Request, error: Exception) -> Response:
    traceback.clear_frames(error.__traceback__)  # or a refused body would wait for the collector
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{request.method} {request.url.path}: {error.detail}.", None, error.status_code
        )
    error = ApiError.of(error)
    response = _json(error.as_json(), error.status)
    if error.status == 429:
        response.headers["retry-after"] = "1"
    return response


def _json(value: Any, status: int = 200) -> Response:
    return Response(json.dumps(value), status, media_type="application/json")
