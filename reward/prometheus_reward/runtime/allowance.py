"""A limit on the total size of the work in progress."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Allowance:
    """A semaphore whose holders have sizes. They enter in order, and one that is over the limit enters alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_use = 0
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def taking(self, size: int) -> AsyncIterator[None]:
        async with self._queue:
            while self._in_use and self._in_use + size > self._limit:
                self._released.clear()
                await self._released.wait()
            self._in_use += size
        try:
            yield
        finally:
            self._in_use -= size
            self._released.set()
