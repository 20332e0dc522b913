"""Running an engine over many prompts so that nothing is computed twice and nothing finished is lost."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.engines.interface import Engine, Request
from prometheus_reward.errors import Failure
from prometheus_reward.runtime import Batcher, Cache, Item, key_of

Compute = Callable[[list[Request]], Awaitable[Sequence[Any]]]


class Scheduler:
    """Looks requests up in the cache, batches the rest with those of concurrent calls, and stores the results."""

    def __init__(self, engine: Engine, seed: int, cache: Cache) -> None:
        self.cache = cache
        self._engine = engine
        self._seed = seed
        self._slots = asyncio.Semaphore(engine.concurrency)
        # One for each set of settings, for as long as a call uses it.
        self._batchers: weakref.WeakValueDictionary[bytes, Batcher] = weakref.WeakValueDictionary()

    async def run(
        self, requests: Sequence[Request], settings: object, sampled_tokens: int, compute: Compute
    ) -> list[Any]:
        """Each request's result from `compute`: JSON data, or a `Failure`, which isn't stored.

        Args:
            settings: All that decides a result beside the request's tokens. Calls with equal settings share batches.
            sampled_tokens: The most tokens that `compute` samples for one request.
        """
        seed = self._seed if sampled_tokens else None
        keys = [key_of([settings, seed], request.tokens.tobytes()) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        results = self.cache.get(list(distinct))
        missing = [
            Item(key, request, request.group, cost=len(request.tokens) + sampled_tokens)
            for key, request in distinct.items()
            if key not in results
        ]
        if missing:
            results |= await self._batcher(settings, compute).run(missing)
        return [results[key] for key in keys]

    def _batcher(self, settings: object, compute: Compute) -> Batcher:
        new = Batcher(functools.partial(self._compute_and_store, compute), self._slots, self._engine.batch_tokens)
        return self._batchers.setdefault(key_of(settings), new)

    async def _compute_and_store(self, compute: Compute, items: list[Item]) -> Sequence[Any]:
        # Seeding from the key makes a sample depend on the row's content, never on its position.
        results = await compute([replace(item.value, seed=int.from_bytes(item.key[:6])) for item in items])
        self.cache.put(
            {item.key: result for item, result in zip(items, results, strict=True) if not isinstance(result, Failure)}
        )
        return results
