"""Stopping a run in which too many rows fail, since the rest would be mistaken for the whole dataset."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prometheus_reward import JudgeError
from prometheus_train.setting import setting


def max_failure_rate_key(rows: str) -> Any:
    return setting(0.5, f"The share of {rows} that may fail before the run stops.")


def stop_if_too_many(errors: Sequence[str], total: int, rows: str, max_failure_rate: float) -> None:
    """Raise if too many rows failed. `errors` has a message for each, from all ranks. `rows` is a noun: "prompts"."""
    if not errors or len(errors) <= max_failure_rate * total:
        return
    [(cause, count)] = Counter(error.partition(":")[0] for error in errors).most_common(1)
    example = next(error for error in errors if error.startswith(cause))
    raise JudgeError(
        f"{len(errors):,} of {total:,} {rows} failed. The commonest cause, in {count:,}: {example.rstrip('.')}. "
        "Fix that, or raise `max_failure_rate`."
    )
