"""Gets greedy outputs from an OpenAI-compatible server, such as vLLM or SGLang."""

import asyncio
import os
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import tenacity

from hvd.base.errors import HVDError, first_line
from hvd_train.common.config import Config
from hvd_train.common.progress import note
from hvd_train.common.target import target_config, target_tokenizer
from hvd_train.traces.generation import Generated

FIRST_WAIT_S = 0.5
_LONGEST_WAIT_S = 60.0
# Not in OpenAI's API. A server that refuses them is asked again without.
_EXTRAS = {"return_token_ids": True, "skip_special_tokens": False}


class _Refusal(HVDError):
    """A failure that may be the fault of one prompt alone."""

    def __init__(self, fault: str, cure: str) -> None:
        super().__init__(f"{fault}; {cure}.")
        self.fault = fault


class Server:
    def __init__(self, run: Config) -> None:
        assert run.traces.server is not None
        self._config = config = run.traces.server
        self._url = config.url.rstrip("/").removesuffix("/v1") + "/v1/completions"
        most = run.traces.max_new_tokens
        self._request = {
            "model": run.served_model,
            "max_tokens": most,
            "temperature": run.traces.temperature,
        }
        self._tokenizer = target_tokenizer(run.target)
        self._vocabulary = target_config(run.target).vocab_size
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise HVDError(f"{config.api_key_env} holds characters that no key has; set it again.")
        self._extras = _EXTRAS
        self._warned_of_text = False
        self._failure: HVDError | None = None

    async def complete_all(
        self,
        prompts: Iterator[tuple[str, list[int]]],
        take: Callable[[str, Generated], None],
        skip: Callable[[str, str], None],
    ) -> None:
        """Hands over each keyed output or refusal. Those under way come before any failure."""

        async def work() -> None:
            while not self._failure and (item := next(prompts, None)):
                try:
                    try:
                        take(item[0], await self._complete(client, item[1], config.retries))
                    except _Refusal as refusal:
                        await settle(*item, refusal)
                except HVDError as error:
                    self._failure = self._failure or error

        async def settle(key: str, prompt: list[int], refusal: _Refusal) -> None:
            """The prompt is at fault if a trivial one works, and it then fails once more."""
            if self._failure:
                return
            try:
                await self._complete(client, self._tokenizer.encode("Hello"), retries=0)
            except _Refusal:
                raise refusal from None
            try:
                take(key, await self._complete(client, prompt, retries=0))
            except _Refusal as again:
                skip(key, again.fault)

        config = self._config
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        limits = httpx.Limits(max_connections=config.concurrency)
        async with httpx.AsyncClient(
            headers=headers, timeout=config.timeout_s, limits=limits
        ) as client:
            await asyncio.gather(*(work() for _ in range(config.concurrency)))
        if self._failure:
            raise self._failure

    async def _complete(
        self, client: httpx.AsyncClient, prompt: list[int], retries: int
    ) -> Generated:
        extras = self._extras
        response = await self._post(client, {**self._request, **extras, "prompt": prompt}, retries)
        if extras and response.status_code in (400, 422):
            response = await self._post(client, {**self._request, "prompt": prompt}, retries)
            if response.is_success:
                self._extras = {}
        if not response.is_success:
            refused = response.status_code in (401, 403)
            cure = f"set {self._config.api_key_env}" if refused else "check traces.server"
            raise self._error(f"answered {response.status_code}", response.text, cure, response)
        try:
            generated = self._parse(response.json()["choices"][0])
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise self._error("gave no completion", first_line(error), "check its url") from None
        if foreign := [it for it in generated.output_ids if not 0 <= it < self._vocabulary]:
            raise HVDError(
                f"The server {self._url} gave the token id {foreign[0]}, and target.model has "
                f"{self._vocabulary} tokens; set target.model to the model that it serves."
            )
        return generated

    async def _post(
        self, client: httpx.AsyncClient, body: dict[str, Any], retries: int
    ) -> httpx.Response:
        """Tries again after a lost connection, a 429 or a 5xx."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError)
            | tenacity.retry_if_result(lambda it: it.status_code == 429 or it.is_server_error),
            stop=lambda state: state.attempt_number > retries or bool(self._failure),
            wait=_pause,
        )
        try:
            return await retrying(client.post, self._url, json=body)
        except tenacity.RetryError as error:
            last = error.last_attempt
        tries, cure = f" in {last.attempt_number} tries" if retries else "", "run again to go on"
        if cause := last.exception():
            raise self._error(f"cannot be reached{tries}", first_line(cause), cure)
        response = last.result()
        raise self._error(f"answered {response.status_code}{tries}", response.text, cure, response)

    def _parse(self, choice: dict[str, Any]) -> Generated:
        reason = choice["finish_reason"]
        if reason not in ("stop", "length"):
            raise ValueError(f"it finished with {reason!r}")
        if ids := choice.get("token_ids"):
            if not all(type(token) is int for token in ids):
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

    def _error(
        self, fault: str, detail: str, cure: str, response: httpx.Response | None = None
    ) -> HVDError:
        if self._key:  # servers quote a key that they refuse
            detail = detail.replace(self._key, "[key]")
        detail = " ".join(detail.split())[:200]
        fault = f"The server {self._url} {fault} ({detail})"
        if response and response.status_code in (401, 429):  # never about the prompt
            return HVDError(f"{fault}; {cure}.")
        return _Refusal(fault, cure)


def _pause(state: tenacity.RetryCallState) -> float:
    outcome = state.outcome
    asked = "" if not outcome or outcome.failed else outcome.result().headers.get("Retry-After", "")
    backed_off = tenacity.wait_random_exponential(2 * FIRST_WAIT_S, min=FIRST_WAIT_S)(state)
    return min(_LONGEST_WAIT_S, max(backed_off, int(asked) if asked.isdecimal() else 0))
