"""Running an engine over many prompts so that nothing is computed twice and nothing finished is lost."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.engines.protocol import Engine, Request
from prometheus_reward.errors import Failure, JudgeUnavailable
from prometheus_reward.runtime import Batcher, Cache, IsSound, Item, key_of, loop

_Compute = Callable[[list[Request]], Awaitable[Sequence[Any]]]

# If the engine fails on this many prompts without one success, the engine is at fault and not the prompts.
_MAX_FAULTS_IN_A_ROW = 256


class Scheduler:
    """Looks requests up in the cache, batches the rest with those of concurrent calls, and stores the results."""

    def __init__(self, engine: Engine, seed: int, cache: Cache) -> None:
        self.cache = cache
        self._engine = engine
        self._seed = seed
        self._faults_in_a_row = 0
        self._slots = asyncio.Semaphore(engine.concurrency)
        # Each set of settings has one batcher, for as long as a call uses it.
        self._batchers: weakref.WeakValueDictionary[bytes, Batcher] = weakref.WeakValueDictionary()

    async def run(
        self, requests: Sequence[Request], settings: object, sampled_tokens: int, compute: _Compute, is_sound: IsSound
    ) -> list[Any]:
        """Return each request's result from `compute`: JSON data, or a `Failure`, which isn't stored.

        Args:
            settings: All that decides a result beside the request's tokens. Calls with equal settings share batches.
            sampled_tokens: How many tokens of a batch to reserve for what `compute` samples for one request.
            is_sound: Whether a stored result is undamaged. If it isn't, it is computed again.
        """
        seed = self._seed if sampled_tokens else None
        keys = [key_of([settings, seed], request.tokens.tobytes()) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        results = self.cache.get(list(distinct), is_sound)
        missing = [
            Item(key, request, request.group, cost=len(request.tokens) + sampled_tokens)
            for key, request in distinct.items()
            if key not in results
        ]
        if missing:
            results |= await self._batcher(settings, compute).run(missing)
        self._stop_if_nothing_works(list(results.values()))
        return [results[key] for key in keys]

    def _stop_if_nothing_works(self, results: list[Any]) -> None:
        """Raise after too many faults in a row.

        Cached results count as successes, since a restarted job computes only what failed before.
        """
        faults = [result for result in results if isinstance(result, Failure) and result.blame == "judge"]
        if len(faults) < len(results):
            self._faults_in_a_row = 0
            return
        self._faults_in_a_row += len(faults)
        if faults and self._faults_in_a_row >= _MAX_FAULTS_IN_A_ROW:
            raise JudgeUnavailable(
                f"{self._engine.model} failed on {self._faults_in_a_row} prompts in a row ({faults[0].message})."
            )

    def _batcher(self, settings: object, compute: _Compute) -> Batcher:
        new = Batcher(functools.partial(self._run_batch, compute), self._slots, self._engine.batch_tokens)
        return self._batchers.setdefault(key_of(settings), new)

    async def _run_batch(self, compute: _Compute, items: list[Item]) -> Sequence[Any]:
        work = self._compute_and_store(compute, items)
        # A model in this process runs one large batch at a time. Cancelling it could lose all the work so far.
        if self._engine.concurrency == 1 and self.cache.stores_work:
            return await loop.shielded(work)
        return await work

    async def _compute_and_store(self, compute: _Compute, items: list[Item]) -> Sequence[Any]:
        # Seeding from the key makes a sample depend on the row's content, never on its position.
        results = await compute([replace(item.value, seed=int.from_bytes(item.key[:6])) for item in items])
        self.cache.put(
            {item.key: result for item, result in zip(items, results, strict=True) if not isinstance(result, Failure)}
        )
        return results
