"""Trying a request again while a server's trouble may pass."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from prometheus_reward.engines.vllm.server import ServerBusy, TransientError
from prometheus_reward.errors import JudgeUnavailable

T = TypeVar("T")

_backoff = tenacity.wait_random_exponential(multiplier=0.05, max=5)


async def retry_until_deadline(attempt: Callable[[], Awaitable[T]], deadline: float) -> T:
    """Try again, backing off, until `deadline` seconds have passed since the first failure."""
    first_failure: float | None = None

    # tenacity's `stop_after_delay` counts from the start, but a first attempt may queue for long on a healthy server.
    def is_overdue(state: tenacity.RetryCallState) -> bool:
        nonlocal first_failure
        if first_failure is None:
            first_failure = time.monotonic()
        return time.monotonic() - first_failure >= deadline

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        assert state.outcome is not None
        error = state.outcome.exception()
        seconds = _backoff(state)
        if isinstance(error, ServerBusy):
            seconds = max(seconds, error.retry_after)
        return min(seconds, deadline)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TransientError), wait=seconds_to_wait, stop=is_overdue, reraise=True
    )
    try:
        return await retrying(attempt)
    except TransientError as error:
        raise JudgeUnavailable(
            f"No usable answer for {deadline:g} s: {error}. Check the server and its address, or raise `deadline`."
        ) from error
