"""Stopping a run in which most completions fail, since its rewards then mean little."""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from prometheus_reward.errors import JudgeError
from prometheus_reward.rewards.scoring import Outcome

logger = logging.getLogger(__name__)


class FailureWatch:
    """Counts the failures among the last `window` rows. A batch that is larger than that counts whole."""

    def __init__(self, max_rate: float, window: int = 128) -> None:
        self._max_rate, self._window = max_rate, window
        self._recent: deque[str | None] = deque()
        self._causes: Counter[str | None] = Counter()
        self._kinds_logged: set[str] = set()

    def add(self, outcomes: Sequence[Outcome]) -> None:
        batch = [outcome.failure or outcome.error for outcome in outcomes]
        self._recent.extend(batch)
        self._causes.update(batch)
        while len(self._recent) > max(self._window, len(batch)):
            oldest = self._recent.popleft()
            self._causes[oldest] -= 1
            if not self._causes[oldest]:
                del self._causes[oldest]

    def check(self, min_rows: int = 32) -> None:
        """Raise if too many have failed. Fewer than `min_rows` can't tell a broken run from bad luck."""
        rows = len(self._recent)
        failed = rows - self._causes[None]
        if rows < min_rows or failed <= self._max_rate * rows:
            return
        commonest = next(cause for cause, _ in self._causes.most_common() if cause)
        # A resumed run starts with a clean record.
        self._recent.clear()
        self._causes.clear()
        raise JudgeError(
            f"{failed} of the last {rows} completions failed, so the rewards mean little. "
            f"The commonest cause: {commonest}. Fix that, or raise `max_failure_rate`."
        )

    def log_new_errors(self, outcomes: Sequence[Outcome]) -> None:
        """The first of each kind, since a reward of None doesn't say why."""
        for error in (outcome.error for outcome in outcomes if outcome.error and not outcome.failure):
            kind = error.partition(":")[0]
            if kind not in self._kinds_logged:
                self._kinds_logged.add(kind)
                logger.warning("A completion was not judged, and others like it won't be reported: %.500s", error)
