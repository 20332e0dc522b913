"""Splitting work into batches, merging the work of concurrent calls, and limiting how much is in progress."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any


def by_budget[T](items: Iterable[T], cost: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Yield consecutive batches whose total cost is at most `budget`. An item that costs more goes alone."""
    batch: list[T] = []
    spent = 0
    for item in items:
        price = cost(item)
        if batch and spent + price > budget:
            yield batch
            batch, spent = [], 0
        batch.append(item)
        spent += price
    if batch:
        yield batch


def in_batches[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield consecutive batches of `size` items. The last may be shorter."""
    return by_budget(items, lambda _: 1, size)


@dataclass(frozen=True)
class Item:
    key: bytes
    """Items with equal keys have equal results."""
    value: Any
    group: int
    """A group's items go into one batch if they fit."""
    cost: int


@dataclass
class _Call:
    """One caller, waiting for `count` results."""

    count: int
    finished: asyncio.Future[None]
    results: dict[bytes, Any] = field(default_factory=dict)

    def receive(self, key: bytes, result: Any) -> None:
        self.results[key] = result
        if len(self.results) == self.count:
            self.finished.set_result(None)


@dataclass
class _Entry:
    """An item that is queued or being computed."""

    item: Item
    calls: list[_Call] = field(default_factory=list)

    @property
    def waiting_calls(self) -> list[_Call]:
        """The calls that haven't failed or been cancelled."""
        return [call for call in self.calls if not call.finished.done()]


class Batcher:
    """Merges the items of concurrent calls into batches, and starts one whenever a slot is free.

    So a lone call never waits for others, and under load the batches grow to `budget`.
    """

    def __init__(
        self, compute: Callable[[list[Item]], Awaitable[Sequence[Any]]], slots: asyncio.Semaphore, budget: int
    ) -> None:
        self._compute = compute
        self._slots = slots
        self._budget = budget
        self._unfinished: dict[bytes, _Entry] = {}
        self._queues: OrderedDict[int, deque[_Entry]] = OrderedDict()  # One for each group, oldest first.
        self._running: dict[asyncio.Task[None], list[_Entry]] = {}
        self._dispatcher: asyncio.Task[None] | None = None

    async def run(self, items: Sequence[Item]) -> dict[bytes, Any]:
        """Return the results by key. Keys must be distinct. A batch's error reaches every call with an item in it."""
        if not items:
            return {}
        call = _Call(len(items), asyncio.get_running_loop().create_future())
        for item in items:
            if item.key not in self._unfinished:
                self._unfinished[item.key] = _Entry(item)
                self._queues.setdefault(item.group, deque()).append(self._unfinished[item.key])
            self._unfinished[item.key].calls.append(call)
        if self._dispatcher is None or self._dispatcher.done():
            self._dispatcher = asyncio.create_task(self._dispatch())
        try:
            await call.finished
        except BaseException:
            self._cancel_abandoned_batches()
            raise
        return call.results

    async def _dispatch(self) -> None:
        while self._queues:
            await self._slots.acquire()
            batch = self._take_batch()
            if not batch:
                self._slots.release()
                continue
            task = asyncio.create_task(self._compute_and_deliver(batch))
            task.add_done_callback(lambda _: self._slots.release())
            self._running[task] = batch

    def _take_batch(self) -> list[_Entry]:
        """Dequeue the oldest whole groups that fit the budget, or the first part of a group that is over it."""
        batch: list[_Entry] = []
        budget_left = self._budget
        while self._queues:
            queue = next(iter(self._queues.values()))
            if batch and sum(entry.item.cost for entry in queue) > budget_left:
                break
            while queue and (not batch or queue[0].item.cost <= budget_left):
                entry = queue.popleft()
                if entry.waiting_calls:
                    batch.append(entry)
                    budget_left -= entry.item.cost
                else:
                    del self._unfinished[entry.item.key]
            if queue:
                break
            self._queues.popitem(last=False)
        return batch

    async def _compute_and_deliver(self, batch: list[_Entry]) -> None:
        try:
            results = await self._compute([entry.item for entry in batch])
            for entry, result in zip(batch, results, strict=True):
                for call in entry.waiting_calls:
                    call.receive(entry.item.key, result)
        except Exception as error:
            for entry in batch:
                for call in entry.waiting_calls:
                    call.finished.set_exception(error)
        finally:
            self._forget(asyncio.current_task())

    def _cancel_abandoned_batches(self) -> None:
        for task, batch in list(self._running.items()):
            if not any(entry.waiting_calls for entry in batch):
                task.cancel()
                self._forget(task)  # Forget it at once, so that no new call joins the cancelled batch.

    def _forget(self, task: Any) -> None:
        for entry in self._running.pop(task, ()):
            del self._unfinished[entry.item.key]


class Allowance:
    """A weighted semaphore. Holders enter in order, and one that is larger than the limit enters alone."""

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
