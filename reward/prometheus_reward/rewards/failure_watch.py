"""Stopping a run in which most completions fail, since its rewards then mean little."""

from collections import Counter, deque
from collections.abc import Sequence

from prometheus_reward.errors import JudgeError
from prometheus_reward.rewards.scoring import Outcome

_WINDOW = 128
_MIN_ROWS = 32  # Fewer can't tell a broken run from bad luck.


class FailureWatch:
    def __init__(self, max_rate: float) -> None:
        self._max_rate = max_rate
        self._recent: deque[str | None] = deque(maxlen=_WINDOW)

    def check(self, outcomes: Sequence[Outcome]) -> None:
        """Add a batch, and raise if too many of the latest rows failed. A batch over the window counts whole."""
        batch = [outcome.failure or outcome.error for outcome in outcomes]
        self._recent.extend(batch)
        rows = batch if len(batch) > _WINDOW else list(self._recent)
        causes = Counter(cause for cause in rows if cause)
        if len(rows) < _MIN_ROWS or causes.total() <= self._max_rate * len(rows):
            return
        self._recent.clear()  # A resumed run starts with a clean record.
        [(commonest, _)] = causes.most_common(1)
        raise JudgeError(
            f"{causes.total()} of the last {len(rows)} completions failed, so the rewards mean little. "
            f"The commonest cause: {commonest}. Fix that, or raise `max_failure_rate`."
        )
