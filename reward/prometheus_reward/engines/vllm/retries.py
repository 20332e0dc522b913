"""Retrying requests, for as long as a server may recover."""

import time
from collections.abc import Awaitable, Callable

import tenacity

from prometheus_reward.engines.vllm.server import Refused, ServerBusy, TransientError
from prometheus_reward.errors import JudgeUnavailable

_backoff = tenacity.wait_random_exponential(multiplier=0.05, max=5)
_short_backoff = tenacity.wait_random_exponential(multiplier=0.02, max=0.5)
# A server that is starting or overloaded doesn't answer 302 or 405, so refusals aren't retried until the deadline.
_MAX_REFUSALS_IN_A_ROW = 40  # About 10 s.


async def retry_times[T](attempt: Callable[[], Awaitable[T]], error_type: type[Exception], tries: int) -> T:
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(error_type),
        wait=_short_backoff,
        stop=tenacity.stop_after_attempt(tries),
        reraise=True,
    )
    return await retrying(attempt)


async def retry_until_deadline[T](attempt: Callable[[], Awaitable[T]], deadline: float) -> T:
    """Try again, backing off, until `deadline` seconds have passed since the first failure."""
    first_failure: float | None = None
    refusals_in_a_row = 0

    # tenacity's `stop_after_delay` counts from the start, but a first attempt may queue for long on a healthy server.
    def is_overdue(state: tenacity.RetryCallState) -> bool:
        nonlocal first_failure, refusals_in_a_row
        if first_failure is None:
            first_failure = time.monotonic()
        refusals_in_a_row = refusals_in_a_row + 1 if isinstance(_error_of(state), Refused) else 0
        return time.monotonic() - first_failure >= deadline or refusals_in_a_row >= _MAX_REFUSALS_IN_A_ROW

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        error = _error_of(state)
        seconds = _short_backoff(state) if isinstance(error, Refused) else _backoff(state)
        if isinstance(error, ServerBusy):
            seconds = max(seconds, error.retry_after)
        return min(seconds, deadline)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TransientError), wait=seconds_to_wait, stop=is_overdue, reraise=True
    )
    try:
        return await retrying(attempt)
    except Refused as error:
        raise JudgeUnavailable(
            f"The server refuses every request: {error}. Check its address, and any proxy in front of it."
        ) from error
    except TransientError as error:
        raise JudgeUnavailable(
            f"No usable answer for {deadline:g} s: {error}. Check the server and its address, or raise `deadline`."
        ) from error


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    assert state.outcome is not None
    return state.outcome.exception()
