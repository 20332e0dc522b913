"""Stopping a run in which most completions fail, since its rewards then mean little."""

from collections import Counter, deque
from collections.abc import Sequence

from prometheus_reward.errors import JudgeError
from prometheus_reward.rewards.scoring import Outcome


class FailureWatch:
    """Fewer than `min_rows` can't tell a broken run from bad luck."""

    def __init__(self, max_rate: float, window: int = 128, min_rows: int = 32) -> None:
        self._max_rate, self._window, self._min_rows = max_rate, window, min_rows
        self._recent: deque[str | None] = deque(maxlen=window)

    def check(self, outcomes: Sequence[Outcome]) -> None:
        """Add a batch, and raise if too many of the latest rows failed. A batch over the window counts whole."""
        batch = [outcome.failure or outcome.error for outcome in outcomes]
        was_checked = len(self._recent) >= self._min_rows
        self._recent.extend(batch)
        if was_checked and not any(batch):  # The rate can't have risen, and a window of thousands is slow to count.
            return
        rows = batch if len(batch) > self._window else list(self._recent)
        causes = Counter(cause for cause in rows if cause)
        if len(rows) < self._min_rows or causes.total() <= self._max_rate * len(rows):
            return
        self._recent.clear()  # A resumed run starts with a clean record.
        [(commonest, _)] = causes.most_common(1)
        raise JudgeError(
            f"{causes.total()} of the last {len(rows)} completions failed, so the rewards mean little. "
            f"The commonest cause: {commonest}. Fix that, or raise `max_failure_rate`."
        )
