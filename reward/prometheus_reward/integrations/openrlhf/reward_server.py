"""The HTTP server that OpenRLHF asks for rewards, with its API key, its size limits and a health route."""

import asyncio
import hmac
import logging
from dataclasses import dataclass, field
from typing import Any

from aiohttp import BasicAuth, web

from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.integrations.labels import with_label
from prometheus_reward.integrations.openrlhf.query_reader import QueryReader
from prometheus_reward.rewards import SampleReward, Scored
from prometheus_reward.rows import parse_json
from prometheus_reward.runtime import Allowance, loop

logger = logging.getLogger(__name__)

ROUTE = "/get_reward"
MAX_REQUEST_BYTES = 16 * 2**20
MAX_WAITING_SAMPLES = 32768
MAX_WAITING_BYTES = 2**30
# A parsed request takes many times its size in memory. So only this many bytes are judged at once; the rest wait raw.
_BYTES_IN_PROGRESS = 2**24
_LONG_TEXT = 2**16  # Reading more characters than this would hold up the other requests.
_FORM = 'Post {"query": [...], "prompts": [...], "labels": [...]} as JSON, with lists of equal length.'


@dataclass
class RewardServer:
    reward: SampleReward
    reader: QueryReader
    key: str = ""
    use_reference: bool = True
    _waiting_samples: int = 0
    _waiting_bytes: int = 0
    _last_refusal: str = ""
    _in_progress: Allowance = field(default_factory=lambda: Allowance(_BYTES_IN_PROGRESS))

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.add_routes([web.get("/health", self._health), web.post(ROUTE, self._answer)])
        return app

    async def _health(self, request: web.Request) -> web.Response:
        """Say whether the server still gives rewards. This route needs no key, so it doesn't give the reason."""
        is_up = self.reward.stopped_by is None
        return web.json_response({"ok": is_up, "waiting": self._waiting_samples}, status=200 if is_up else 503)

    async def _answer(self, request: web.Request) -> web.Response:
        if not self._has_key(request):
            return self._refuse(401, "A request came without the right key.")
        # A web page can make a browser post other types to a local port.
        if request.content_type != "application/json":
            return self._refuse(415, _FORM)
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return self._refuse(413, f"A request has at most {MAX_REQUEST_BYTES // 2**20} MiB.")
        try:
            return await self._rewards_for(body)
        except InputError as error:
            return self._refuse(422, str(error))
        except JudgeError as error:
            return self._refuse(503, str(error))

    async def _rewards_for(self, body: bytes) -> web.Response:
        count = len(_samples_in(body))
        if self._waiting_samples + count > MAX_WAITING_SAMPLES or self._waiting_bytes + len(body) > MAX_WAITING_BYTES:
            return self._refuse(429, f"At most {MAX_WAITING_SAMPLES:,} samples or 1 GiB can wait for the judge.")
        self._waiting_samples += count
        self._waiting_bytes += len(body)
        try:
            async with self._in_progress.taking(len(body)):
                scored = await loop.gather(self._score(*sample) for sample in _samples_in(body))
            return web.json_response(_reply(scored))
        finally:
            self._waiting_samples -= count
            self._waiting_bytes -= len(body)

    async def _score(self, query: str, prompt_text: str, label: Any) -> Scored:
        if len(query) + len(prompt_text) > _LONG_TEXT:
            prompt, sampled = await asyncio.to_thread(self.reader.read, query, prompt_text)
        else:
            prompt, sampled = self.reader.read(query, prompt_text)
        row = with_label({"prompt": prompt, "label": label}, "label", self.reward.column_map, self.use_reference)
        return await self.reward.score(row, sampled.completion, sampled)

    def _has_key(self, request: web.Request) -> bool:
        """Check the key. OpenRLHF can't set a header, so the key may also come as the password in its URL."""
        if not self.key:
            return True
        header = request.headers.get("Authorization", "")
        try:
            given = BasicAuth.decode(header).password
        except ValueError:
            given = header.removeprefix("Bearer ")
        return hmac.compare_digest(given.encode(errors="replace"), self.key.encode())

    def _refuse(self, status: int, message: str) -> web.Response:
        """Return an error response, and log its cause, since OpenRLHF logs only the status."""
        if message[:60] != self._last_refusal[:60]:
            logger.error("No reward (HTTP %d): %s", status, message)
        self._last_refusal = message
        return web.json_response({"error": message}, status=status)


def _samples_in(body: bytes) -> list[tuple[str, str, Any]]:
    try:
        content = parse_json(body.decode())
        queries, prompts = content["query"], content["prompts"]
        labels = content.get("labels") or [None] * len(queries)
        are_lists = all(isinstance(each, list) for each in (queries, prompts, labels))
        if queries and are_lists and all(isinstance(text, str) for text in queries + prompts):
            return list(zip(queries, prompts, labels, strict=True))
    except (ValueError, LookupError, TypeError):
        pass
    raise InputError(_FORM)


def _reply(all_scored: list[Scored]) -> dict[str, Any]:
    """Return the reply's JSON, with numbers for one sample, as OpenRLHF expects, and with lists for several."""

    def cell(values: list[float]) -> float | list[float]:
        return values[0] if len(values) == 1 else values

    rewards = cell([scored.reward for scored in all_scored])
    logs = {f"judge_{name}": cell([scored.logs[name] for scored in all_scored]) for name in all_scored[0].logs}
    return {"rewards": rewards, "scores": rewards, "extra_logs": logs}
