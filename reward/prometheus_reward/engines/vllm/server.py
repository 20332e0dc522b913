"""One vLLM server: requests to it, what its errors mean, and what it says about itself."""

import asyncio
import functools
import os
import re
import ssl
from dataclasses import dataclass
from typing import Any

import httpx
import orjson
import tenacity
from packaging.version import Version

from prometheus_reward.engines import Source
from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.runtime import printable

_MIN_VERSION = Version("0.26")
WEIGHTS_PREFIX = "weights-"
"""`prometheus-reward serve` also serves the model under this prefix and its weights' fingerprint."""
_NO_LIMIT = 2**30  # For entries that state no context length, such as adapters.
_TRIES_FOR_CHECK = 12


class TransientError(Exception):
    """An error that may pass, so that the request is worth another try."""


class ServerDown(TransientError):
    """The server can't be reached."""


class ServerBusy(TransientError):
    """The server asks us to slow down."""

    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class BadResponse(TransientError):
    """The server failed or sent an unusable response, through its own fault or the request's."""


class Refused(BadResponse):
    """The server redirected the request or called it wrong. A proxy or a temporary state can cause that too."""


class KeyRefused(Refused):
    """The API key is missing or wrong."""


class ModelUnknown(Refused):
    """The server doesn't know the model's name. It may have restarted with other weights."""


class PromptsFailed(Exception):
    """The server failed on these prompts, although it can handle others."""


@dataclass(frozen=True)
class ServedModel:
    """A model as its server describes it."""

    names: tuple[str, ...]
    root: str
    """The hub name or folder that the model was loaded from."""
    context: int
    ranks: int
    """The number of data-parallel ranks."""

    @property
    def fingerprint(self) -> str | None:
        return next((name for name in self.names if name.startswith(WEIGHTS_PREFIX)), None)


class Server:
    def __init__(self, url: str, source: Source) -> None:
        self.url, self._source = url, source
        self._clients: dict[int | None, httpx.AsyncClient] = {}

    async def call(self, route: str, body: dict[str, Any] | None = None, rank: int | None = None) -> Any:
        return self._json(await self._send(route, body, rank))

    async def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Make a call that checks the server. Refusals are retried, so `Refused` means that it refuses consistently."""
        return self._json(await self._send_until_accepted(route, body))

    def _json(self, response: httpx.Response) -> Any:
        try:
            return orjson.loads(response.content)
        except orjson.JSONDecodeError as error:
            raise BadResponse(f"{self.url} sent invalid JSON") from error

    async def describe(self, model: str | None) -> ServedModel:
        """Return what the server says about `model`, or about its only model."""
        try:
            listed = (await self.ask("/v1/models"))["data"]
            version = Version((await self.ask("/version"))["version"])
            roots = {entry["root"] for entry in listed if model is None or _is_entry_for(entry, model)}
            entries = [entry for entry in listed if entry["root"] in roots]
            context = min(entry["max_model_len"] or _NO_LIMIT for entry in listed)
        except InputError:
            raise
        except (Refused, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self.url} doesn't answer as vLLM does ({error}). Check the address.") from error
        if version < _MIN_VERSION:
            raise JudgeError(f"{self.url} runs vLLM {version}. Exact label probabilities need {_MIN_VERSION} or later.")
        if len(roots) != 1:
            served = ", ".join(entry["id"] for entry in listed if not entry["id"].startswith(WEIGHTS_PREFIX))
            if model:
                served += f", not {model}"
            raise InputError(f"{self.url} serves {printable(served)}. Name one that it serves.")
        return ServedModel(tuple(entry["id"] for entry in entries), roots.pop(), context, await self._count_ranks())

    async def _count_ranks(self) -> int:
        """Return the number of data-parallel ranks, which only the metrics reveal."""
        try:
            metrics = (await self._send_until_accepted("/metrics")).text
        except Refused:
            return 1
        # Most metrics have a series only for ranks that have served. The sleep state has one for each from the start.
        ranks = set(re.findall(r'^vllm:\w+\{(?:[^}]*,)?engine="(\d+)"', metrics, re.MULTILINE))
        return max(1, len(ranks))

    async def _send_until_accepted(self, route: str, body: dict[str, Any] | None = None) -> httpx.Response:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Refused),
            wait=tenacity.wait_fixed(0.03),
            stop=tenacity.stop_after_attempt(_TRIES_FOR_CHECK),
            reraise=True,
        )
        try:
            return await retrying(self._send, route, body)
        except KeyRefused as error:
            raise InputError(f"{error}.") from error

    async def _send(self, route: str, body: dict[str, Any] | None = None, rank: int | None = None) -> httpx.Response:
        content = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        try:
            async with asyncio.timeout(self._source.timeout):
                response = await self._client(rank).request("POST" if body else "GET", route, content=content)
        except TimeoutError as error:
            raise ServerDown(f"{self.url} gave no answer in {self._source.timeout:g} s") from error
        except httpx.RequestError as error:
            raise ServerDown(f"{self.url} can't be reached ({str(error) or type(error).__name__})") from error
        if not response.is_success:
            raise self._error_for(route, response)
        return response

    def _error_for(self, route: str, response: httpx.Response) -> Exception:
        status = response.status_code
        if status in (401, 403):
            return KeyRefused(
                f"{self.url} refuses the request (HTTP {status}). Set its key in {self._source.key_variable}"
            )
        detail = f"a redirect to {response.headers['location']}" if response.has_redirect_location else response.text
        message = f"{self.url} answered HTTP {status}: {printable(detail[:300])}"
        if status in (429, 503):
            wait = response.headers.get("retry-after", "")
            return ServerBusy(message, float(wait) if wait.isdecimal() else 0)
        if status in (408, 502, 504):
            return ServerDown(message)
        if status == 404 and route == "/v1/completions":
            return ModelUnknown(message)
        if status >= 500:
            return BadResponse(message)
        return Refused(message)

    def _client(self, rank: int | None) -> httpx.AsyncClient:
        if rank not in self._clients:
            headers = {"Content-Type": "application/json"}
            if key := os.environ.get(self._source.key_variable, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise InputError(f"{self._source.key_variable} must hold printable ASCII only.")
                headers["Authorization"] = f"Bearer {key}"
            if rank is not None:
                headers["X-data-parallel-rank"] = str(rank)
            self._clients[rank] = httpx.AsyncClient(
                base_url=self.url,
                headers=headers,
                timeout=httpx.Timeout(None, connect=10),
                # vLLM closes idle connections after 5 s, and a request sent just then would fail.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=2),
                verify=_tls(),
                trust_env=False,  # A cluster's web proxy must see neither the rows nor the key.
            )
        return self._clients[rank]


def _is_entry_for(entry: dict[str, Any], model: str) -> bool:
    names = (entry["id"], entry["root"])
    return model in names or os.path.realpath(model) in names


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
