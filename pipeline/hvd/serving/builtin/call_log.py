"""Writes each call as a line of JSON that `hvd-train --prompts` reads. docs/formats.md has it."""

import json
import logging
import os
import secrets
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from hvd.base.constants import CALL_LOG_FORMAT
from hvd.base.errors import first_line
from hvd.base.files import digest
from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.calls import Call, Choice
from hvd.serving.builtin.protocol import ChatBody
from hvd.serving.builtin.responses import as_message

_MOST_REMEMBERED = 4096  # prompts, by which a next turn finds its session

log = logging.getLogger(__name__)


class CallLog:
    """Each start of the server has a file of its own, which is made with the first call."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        name = (
            f"calls-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(4)}.jsonl"
        )
        self._path, self._sessions = folder / name, dict[str, str]()
        self._append(b"")  # a folder that cannot be written must show now
        self._path.unlink()

    def write(self, call: Call, backend: Backend) -> None:
        """A line for each choice that has tokens. A full disk fails no request."""
        try:
            lines = [self._line(call, choice, backend) for choice in call.choices if choice.output]
            if lines:
                self._append("".join(json.dumps(line) + "\n" for line in lines).encode())
        except (OSError, RecursionError) as error:
            log.error("A call is missing from %s: %s.", self._path, first_line(error))

    def _append(self, data: bytes) -> None:
        """Whole or not at all. The file is opened anew, so that it may be moved away."""
        with open(self._path, "ab", 0, opener=partial(os.open, mode=0o600)) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                with suppress(OSError):
                    file.truncate(size)
                raise

    def _line(self, call: Call, choice: Choice, backend: Backend) -> dict[str, Any]:
        body, request = call.body, dict[str, Any]()
        if isinstance(body, ChatBody):
            request["messages"] = messages = [message.as_turn() for message in body.messages]
            request |= {"tools": body.tools} if body.tools else {}
        else:
            request["prompt"] = backend.tokenizer.decode(choice.prompt)
            messages = [{"role": "user", "content": request["prompt"]}]
        # To a reader, an answer that was abandoned is one that was cut short.
        reason = choice.finish_reason or "length"
        answer = {"message": as_message(choice.parser.whole), "finish_reason": reason}
        return {
            "hvd_log": CALL_LOG_FORMAT,
            "time": call.created,
            "session_id": call.session or self._session_of(messages),
            "model": backend.name,
            "revision": backend.revision,
            "dtype": backend.dtype,
            "tokenizer": backend.runtime.fingerprint,
            "request": request,
            "response": {"id": f"{call.id}-{choice.index}", "choices": [answer]},
            "prompt_token_ids": choice.prompt,
            "token_ids": choice.output,
        }

    def _session_of(self, messages: list[dict[str, Any]]) -> str:
        """That of the call whose messages these extend, or else one named after them."""
        said = [(it["role"], ascii(it["content"])) for it in messages]
        ends = (end for end in range(len(said) - 1, 0, -1) if said[end][0] == "assistant")
        earlier = (self._sessions.get(digest(said[:end])) for end in islice(ends, 2))
        own = digest(said)
        session = self._sessions[own] = next(filter(None, earlier), own[:16])
        if len(self._sessions) > _MOST_REMEMBERED:
            del self._sessions[next(iter(self._sessions))]
        return session
