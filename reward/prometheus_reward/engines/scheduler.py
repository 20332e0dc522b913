"""Running an engine over many prompts so that nothing is computed twice and nothing finished is lost."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prometheus_reward.engines.interface import Engine, Request
from prometheus_reward.errors import Failure, JudgeError
from prometheus_reward.runtime import Cache, Store, by_budget, key_of, loop

logger = logging.getLogger(__name__)
Compute = Callable[[list[Request]], Awaitable[Sequence[Any]]]

_PROBE = "The quick brown fox, asked to grade 17 answers from 1 to 5, wrote"
_PROBE_TOLERANCE = 0.15  # Nats: above the noise of 16-bit weights.


class Memo:
    def __init__(self, engine: Engine, seed: int, cache: Cache) -> None:
        self._engine, self._seed, self.cache = engine, seed, cache
        self._slots = asyncio.Semaphore(engine.concurrency)

    async def run(
        self, requests: Sequence[Request], settings: object, extra_tokens: int, compute: Compute
    ) -> list[Any]:
        """Each request's result from `compute`: JSON data, or a `Failure`, which isn't stored.

        `settings` is whatever decides a result beside the tokens, and `extra_tokens` what a request adds to them.
        """
        salt = [settings, self._seed if extra_tokens else None]
        keys = [key_of(salt, request.tokens.tobytes()) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        results = self.cache.get(list(distinct))
        groups: dict[int, list[bytes]] = {}
        for key, request in distinct.items():
            if key not in results:
                groups.setdefault(request.group, []).append(key)

        def cost(key: bytes) -> int:
            return len(distinct[key].tokens) + extra_tokens

        async def finish(batch: list[bytes]) -> None:
            # The seed comes from the content, never from a row's position.
            seeded = [replace(distinct[key], seed=int.from_bytes(key[:6])) for key in batch]
            async with self._slots:
                computed = dict(zip(batch, await compute(seeded), strict=True))
            self.cache.put({key: value for key, value in computed.items() if not isinstance(value, Failure)})
            results.update(computed)

        budget = self._engine.batch_tokens
        parts = [part for group in groups.values() for part in by_budget(group, cost, budget)]
        batches = by_budget(parts, lambda part: sum(map(cost, part)), budget)
        await loop.gather(finish(list(itertools.chain(*batch))) for batch in batches)
        return [results[key] for key in keys]


async def open_cache(engine: Engine, job: Store | None, shared: Store | None) -> Cache:
    """The stores, as far as they are safe to use with this engine's weights."""
    if job is None and shared is None:
        return Cache()
    if (identity := engine.identity()) is not None:
        return Cache(identity, job=job, shared=shared)
    if job is None:
        return Cache()
    logger.info("The server doesn't identify the weights of %s, so nothing is shared with other jobs.", engine.model)
    return Cache(await _identity_within(job, engine), job=job)


async def _identity_within(job: Store, engine: Engine) -> str:
    """A name for unidentified weights that holds, within one job, while they answer a probe the same way."""
    tokens = engine.tokenizer.encode(_PROBE)
    answers = await engine.read([Request(tokens[:end]) for end in (4, 8, len(tokens))], tokens[:5].tolist())
    if any(isinstance(answer, Failure) for answer in answers):
        raise JudgeError(f"The server fails on a short test prompt: {answers}. Check its log.")
    key = key_of(["weights seen", engine.model])
    seen: list[tuple[str, Any]] = job.get([key]).get(key, [])
    for identity, earlier in seen:
        if np.allclose(np.array(answers), earlier, rtol=0, atol=_PROBE_TOLERANCE):
            return identity
    if seen:
        logger.warning("The server's weights have changed since this job began, so its earlier work is not used.")
    identity = uuid.uuid4().hex
    job.put({key: [*seen, (identity, answers)]})
    return identity
