"""Working through a list in batches, behind a progress bar."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from prometheus_reward.jobs import progress_bar
from prometheus_reward.runtime import in_batches, loop

_BATCH = 64
_MIN_IN_FLIGHT = 4


def work_through[Item, Result](
    items: Sequence[Item], work: Callable[[list[Item]], Awaitable[list[Result]]], concurrency: int
) -> list[Result]:
    """The results in order. Enough batches are in flight to keep a model of that `concurrency` busy."""
    turn = asyncio.Semaphore(max(_MIN_IN_FLIGHT, concurrency))
    with progress_bar() as bar:
        bar_task = bar.add_task("", total=len(items))

        async def in_turn(batch: list[Item]) -> list[Result]:
            async with turn:
                results = await work(batch)
            bar.advance(bar_task, len(batch))
            return results

        batches = loop.run(loop.gather(map(in_turn, in_batches(items, _BATCH))))
    return [result for batch in batches for result in batch]
