"""Gets greedy outputs from an OpenAI-compatible server, such as vLLM or SGLang."""

import os
import random
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any

import httpx

from hvd.base.errors import HVDError, first_line
from hvd_train.common.config import ServerConfig
from hvd_train.common.progress import note
from hvd_train.traces.generation import Generated

FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 60.0
# Not in OpenAI's API. A server that refuses them is asked again without.
_EXTRAS = {"return_token_ids": True, "skip_special_tokens": False}


class Server:
    def __init__(self, config: ServerConfig, model: str, tokenizer: Any, max_tokens: int) -> None:
        self._config = config
        self._url = config.url.rstrip("/").removesuffix("/v1") + "/v1/completions"
        self._request = {"model": model, "max_tokens": max_tokens, "temperature": 0}
        self._tokenizer = tokenizer
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise HVDError(f"{config.api_key_env} holds characters that no key has; set it again.")
        self._extras = _EXTRAS
        self._warned_of_text = False
        self._giving_up = threading.Event()

    def complete_all(
        self, prompts: Iterable[tuple[str, list[int]]]
    ) -> Iterator[tuple[str, Generated]]:
        """Keyed outputs, as they come. On a failure, those under way still come before it."""
        config, waiting = self._config, iter(prompts)
        running: dict[Future[Generated], str] = {}
        failure = None
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=config.concurrency)
        pool = ThreadPoolExecutor(config.concurrency)
        with httpx.Client(headers=headers, timeout=config.timeout_s, limits=limits) as client:
            try:
                while True:
                    room = 0 if failure else config.concurrency - len(running)
                    for key, prompt in islice(waiting, room):
                        running[pool.submit(self._complete, client, prompt)] = key
                    if not running:
                        break
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        key = running.pop(future)
                        if error := future.exception():
                            failure = failure or error
                            self._giving_up.set()
                        else:
                            yield key, future.result()
            finally:
                self._giving_up.set()
                pool.shutdown(wait=False)
        if failure:
            raise failure

    def _complete(self, client: httpx.Client, prompt: list[int]) -> Generated:
        extras = self._extras
        response = self._post(client, {**self._request, **extras, "prompt": prompt})
        if extras and response.status_code in (400, 422):
            response = self._post(client, {**self._request, "prompt": prompt})
            if response.is_success:
                self._extras = {}
        if not response.is_success:
            refused = response.status_code in (401, 403)
            cure = f"set {self._config.api_key_env}" if refused else "check traces.server"
            raise self._error(f"answered {response.status_code}", response.text, cure)
        try:
            return self._parse(response.json()["choices"][0])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._error("gave no completion", first_line(error), "check its url") from None

    def _post(self, client: httpx.Client, body: dict[str, Any]) -> httpx.Response:
        """Tries again after a lost connection, a 429 or a 5xx."""
        attempt = 0
        while True:
            pause = FIRST_WAIT_S * 2**attempt * random.uniform(1, 1.5)
            try:
                response = client.post(self._url, json=body)
            except httpx.HTTPError as error:
                fault, detail = "cannot be reached", first_line(error)
            else:
                if response.status_code != 429 and response.status_code < 500:
                    return response
                fault, detail = f"answered {response.status_code}", response.text
                asked = response.headers.get("Retry-After", "")
                pause = max(pause, int(asked)) if asked.isdecimal() else pause
            attempt += 1
            if attempt > self._config.retries or self._giving_up.wait(min(pause, _LONGEST_WAIT_S)):
                raise self._error(f"{fault} in {attempt} tries", detail, "run again to go on")

    def _parse(self, choice: dict[str, Any]) -> Generated:
        reason = choice["finish_reason"]
        if reason not in ("stop", "length"):
            raise ValueError(f"it finished with {reason!r}")
        if ids := choice.get("token_ids"):
            if not all(isinstance(token, int) and 0 <= token < 2**31 for token in ids):
                raise ValueError("token_ids holds more than ids")
            return Generated(ids, reason)
        if not self._warned_of_text:
            self._warned_of_text = True
            note(
                "Warning: the server gives no token ids; its text is encoded again, and may differ."
            )
        ids = self._tokenizer.encode(choice["text"], add_special_tokens=False)
        end = self._tokenizer.eos_token_id
        if reason == "stop" and end is not None and ids[-1:] != [end]:
            ids.append(end)
        if not ids:
            raise ValueError("its text is empty")
        return Generated(ids, reason)

    def _error(self, fault: str, detail: str, cure: str) -> HVDError:
        if self._key:  # servers quote a key that they refuse
            detail = detail.replace(self._key, "[key]")
        detail = " ".join(detail.split())[:200]
        return HVDError(f"The server {self._url} {fault} ({detail}); {cure}.")
