"""A stand-in for vLLM that answers at once: for known right answers, for faults, and for timing the client alone.

python scripts/mock_vllm.py MODEL PORT [--even]
"""

import asyncio
import math
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import orjson
from aiohttp import web

Probs = Callable[[Sequence[int], Sequence[int]], list[float]]

FAULTS = ("reset", "hang", "429", "500", "503", "cut_off", "missing_label", "nan", "shuffled", "missing_choice")


def hashed_probs(prompt: Sequence[int], labels: Sequence[int]) -> list[float]:
    """Probabilities that depend on the whole prompt, so that an answer given to the wrong row shows."""
    digest = hash(tuple(prompt))
    weights = [1 + (digest >> 8 * place) % 256 for place in range(len(labels))]
    return [0.9 * weight / sum(weights) for weight in weights]


def even_probs(prompt: Sequence[int], labels: Sequence[int]) -> list[float]:
    """No sentence sways these, whereas hashed probabilities make many look like appeals."""
    return [0.9 / len(labels)] * len(labels)


@dataclass
class MockVLLM:
    model: str
    """A folder or hub name with a tokenizer."""
    probs: Probs = hashed_probs
    write: Callable[[Sequence[int], int], str] = lambda prompt, seed: f"Text {seed % 1000}. [RESULT] 3"
    port: int = 0
    fingerprint: str | None = None
    version: str = "0.32.0"
    context: int = 4096
    ranks: int = 1
    key: str | None = None
    fault_rate: float = 0
    faults: Sequence[str] = FAULTS
    delay: float = 0
    prompts_seen: int = 0
    probes_seen: int = 0
    """The client's checks of the weights, which count neither in `prompts_seen` nor in `log`."""
    refuses: Callable[[Sequence[int]], int | None] = lambda prompt: None
    """The HTTP status, if any, that a prompt causes."""
    faults_made: Counter[str] = field(default_factory=Counter)
    log: list[tuple[str | None, dict[str, Any]]] | None = None
    """If given, it gets each completion request's rank header and body."""

    def __post_init__(self) -> None:
        from prometheus_reward.engines import Probe, Tokenizer

        self.tokenizer, self._random = Tokenizer(self.model), random.Random(0)
        self._ranks_that_served: set[str] = set()
        self._probe = [request.tokens.tolist() for request in Probe(self.tokenizer).requests]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        if self._runner.sites:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self) -> None:
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{route:.*}", self._answer)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def _answer(self, request: web.Request) -> web.Response:
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return _json({"error": "Unauthorized"}, 401)
        fault = self._random.choice(self.faults) if self._random.random() < self.fault_rate else ""
        self.faults_made[fault] += bool(fault)
        if fault == "reset" and request.transport:
            request.transport.abort()
        if fault == "hang":
            await asyncio.sleep(60)
        if fault.isdecimal():
            return _refusal(int(fault))
        response = await self._route(request, fault)
        if fault == "cut_off" and request.path != "/metrics":
            response.body = response.text[:-9].encode() if response.text else b""
        return response

    async def _route(self, request: web.Request, fault: str) -> web.Response:
        names = [self.model, *([f"weights-{self.fingerprint}"] if self.fingerprint else [])]
        if request.path == "/v1/models":
            return _json({"data": [{"id": name, "root": self.model, "max_model_len": self.context} for name in names]})
        if request.path in ("/version", "/health"):
            return _json({"version": self.version})
        if request.path == "/metrics":
            # As in vLLM, only the sleep state has a series for a rank that hasn't served yet.
            lines = [f'vllm:num_requests_running{{engine="{rank}"}} 0\n' for rank in self._ranks_that_served]
            lines += [f'vllm:engine_sleep_state{{engine="{i}",sleep_state="awake"}} 1\n' for i in range(self.ranks)]
            return web.Response(text="".join(lines))
        body = orjson.loads(await request.read() or b"{}")
        if body.get("model") not in names:
            return _json({"error": {"message": "no such model or route"}}, 404)
        if request.path == "/tokenize":
            return _json({"tokens": self.tokenizer.encode(body["prompt"]).tolist()})
        if status := next(filter(None, map(self.refuses, body["prompt"])), None):
            return _refusal(status)
        if body["prompt"] == self._probe:
            self.probes_seen += 1
            return _json({"choices": _spoiled(self._probe_choices(body), fault)})
        self._ranks_that_served.add(request.headers.get("X-data-parallel-rank", "0"))
        if self.log is not None:
            self.log.append((request.headers.get("X-data-parallel-rank"), body))
        if max(map(len, body["prompt"])) >= self.context:
            return _json({"error": {"message": "a prompt is too long"}}, 400)
        await asyncio.sleep(self.delay)
        self.prompts_seen += len(body["prompt"])
        return _json({"choices": _spoiled(self._choices(body), fault)})

    def _probe_choices(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        try:
            return _read_choices(body, self.probs)
        except Exception:  # A test's `probs` need only know that test's prompts and labels.
            return _read_choices(body, hashed_probs)

    def _choices(self, body: dict[str, Any]) -> list[dict[str, Any]]:
        if body.get("logprob_token_ids"):
            return _read_choices(body, self.probs)
        seeds = [body.get("seed", 0) + i for i in range(body.get("n", 1))]
        texts = [self.write(prompt, seed) for prompt in body["prompt"] for seed in seeds]
        limit, end = body["max_tokens"], self.tokenizer.pretrained.eos_token_id
        samples = [[*self.tokenizer.encode(text).tolist(), end] for text in texts]
        return [
            {
                "index": index,
                "text": self.tokenizer.decode(tokens[:limit]),
                "token_ids": tokens[:limit],
                "finish_reason": "length" if len(tokens) > limit else "stop",
            }
            for index, tokens in enumerate(samples)
        ]


def _read_choices(body: dict[str, Any], probs: Probs) -> list[dict[str, Any]]:
    labels = body["logprob_token_ids"]
    keys = [f"token_id:{label}" for label in labels]
    log_probs = ([math.log(p) if p else -9999 for p in probs(each, labels)] for each in body["prompt"])
    choices = [{"logprobs": {"top_logprobs": [dict(zip(keys, each, strict=True))]}} for each in log_probs]
    return [{"index": index, **choice} for index, choice in enumerate(choices)]


def _spoiled(choices: list[dict[str, Any]], fault: str) -> list[dict[str, Any]]:
    top = choices[-1].get("logprobs", {}).get("top_logprobs", [{}])[0]
    if fault == "missing_label" and top:
        top.popitem()
    if fault == "nan" and top:
        top[next(iter(top))] = math.nan
    return choices[::-1] if fault == "shuffled" else choices[1:] if fault == "missing_choice" else choices


def _refusal(status: int) -> web.Response:
    response = _json({"error": {"message": "planted fault"}}, status)
    if 300 <= status < 400:
        response.headers["Location"] = "/login"
    return response


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(content), status=status, content_type="application/json")


if __name__ == "__main__":
    chosen = even_probs if "--even" in sys.argv else hashed_probs
    with MockVLLM(sys.argv[1], chosen, port=int(sys.argv[2]), fingerprint="mock") as server:
        print(server.url, flush=True)
        threading.Event().wait()
