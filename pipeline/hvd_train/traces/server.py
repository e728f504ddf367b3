"""Gets greedy outputs from an OpenAI-compatible server, such as vLLM or SGLang."""

import asyncio
import os
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import tenacity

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
        self._failure: HVDError | None = None

    async def complete_all(
        self, prompts: Iterator[tuple[str, list[int]]], take: Callable[[str, Generated], None]
    ) -> None:
        """Hands over each keyed output. On a failure, those under way still come before it."""

        async def work() -> None:
            while not self._failure and (item := next(prompts, None)):
                try:
                    take(item[0], await self._complete(client, item[1]))
                except HVDError as error:
                    self._failure = self._failure or error

        config = self._config
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=config.concurrency)
        async with httpx.AsyncClient(
            headers=headers, timeout=config.timeout_s, limits=limits
        ) as client:
            await asyncio.gather(*(work() for _ in range(config.concurrency)))
        if self._failure:
            raise self._failure

    async def _complete(self, client: httpx.AsyncClient, prompt: list[int]) -> Generated:
        extras = self._extras
        response = await self._post(client, {**self._request, **extras, "prompt": prompt})
        if extras and response.status_code in (400, 422):
            response = await self._post(client, {**self._request, "prompt": prompt})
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

    async def _post(self, client: httpx.AsyncClient, body: dict[str, Any]) -> httpx.Response:
        """Tries again after a lost connection, a 429 or a 5xx."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError)
            | tenacity.retry_if_result(lambda it: it.status_code == 429 or it.is_server_error),
            stop=lambda state: state.attempt_number > self._config.retries or bool(self._failure),
            wait=_pause,
        )
        try:
            return await retrying(client.post, self._url, json=body)
        except tenacity.RetryError as error:
            last = error.last_attempt
        if cause := last.exception():
            fault, detail = "cannot be reached", first_line(cause)
        else:
            fault, detail = f"answered {last.result().status_code}", last.result().text
        raise self._error(f"{fault} in {last.attempt_number} tries", detail, "run again to go on")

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


def _pause(state: tenacity.RetryCallState) -> float:
    outcome = state.outcome
    asked = "" if not outcome or outcome.failed else outcome.result().headers.get("Retry-After", "")
    backed_off = tenacity.wait_random_exponential(2 * FIRST_WAIT_S, min=FIRST_WAIT_S)(state)
    return min(_LONGEST_WAIT_S, max(backed_off, int(asked) if asked.isdecimal() else 0))
