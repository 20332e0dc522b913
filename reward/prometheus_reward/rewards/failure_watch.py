"""Stopping a run in which most completions fail, since its rewards then mean little."""

import logging
from collections import Counter, deque
from collections.abc import Sequence

from prometheus_reward.errors import JudgeError
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.runtime import printable

logger = logging.getLogger(__name__)


class FailureWatch:
    """Counts the failures among the last `window` rows. A batch that is larger than that counts whole."""

    def __init__(self, max_rate: float, window: int = 128) -> None:
        self._max_rate, self._window = max_rate, window
        self._recent: deque[str | None] = deque()
        self._causes: Counter[str | None] = Counter()
        self._errors: Counter[str] = Counter()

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

    def log_errors(self, outcomes: Sequence[Outcome]) -> None:
        """Log the 1st, 2nd, 4th and so on of each kind, since a missing reward doesn't say why it is missing."""
        for error in (outcome.error for outcome in outcomes if outcome.error and not outcome.failure):
            kind = error.partition(":")[0]
            self._errors[kind] += 1
            if (count := self._errors[kind]).bit_count() == 1:
                logger.warning("A completion was not judged (%d so far like it): %.500s", count, printable(error))
