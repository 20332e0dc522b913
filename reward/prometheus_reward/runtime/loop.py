"""One event loop on a background thread, on which all judging runs.

Connections and batches belong to a loop. With one of our own, they outlive a caller's `asyncio.run`, and calls from
scripts, notebooks, threads and other loops all share them.
"""

import asyncio
import functools
import logging
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any

logger = logging.getLogger(__name__)
_starting = threading.Lock()
_shielded: set[asyncio.Task[Any]] = set()


def submit[T](work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start `work` on the background loop."""
    return asyncio.run_coroutine_threadsafe(work, _background_loop())


def run[T](work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on the background loop, and block until it is done."""
    return wait(submit(work))


def wait[T](future: Future[T]) -> T:
    """Block until submitted work is done."""
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, leave nothing running.


def in_background[**P, T](function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make an async function run on the background loop, whichever loop awaits it. Cancellation reaches it there."""

    @functools.wraps(function)
    async def from_any_loop(*args: P.args, **kwargs: P.kwargs) -> T:
        work = function(*args, **kwargs)
        if asyncio.get_running_loop() is _background_loop():
            return await work
        return await asyncio.wrap_future(submit(work))

    return from_any_loop


async def shielded[T](work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, even if the caller is cancelled."""
    task = asyncio.create_task(work)
    _shielded.add(task)
    task.add_done_callback(_shielded.discard)
    return await asyncio.shield(task)


def finish_shielded_work() -> None:
    """Block until all work started by `shielded` has ended. Call it after Ctrl-C, so that the work is kept."""

    async def all_ended() -> None:
        await asyncio.gather(*map(asyncio.shield, _shielded), return_exceptions=True)

    if _shielded:
        logger.warning("Finishing the running batch, so that it is kept. Press Ctrl-C again to drop it.")
        run(all_ended())


async def gather[T](work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all the work like `asyncio.gather`, but cancel the rest at the first failure."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _background_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())  # A forked child doesn't inherit its parent's thread, so it starts its own.


@functools.cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="prometheus-reward", daemon=True).start()
    return loop
