"""The metrics and columns that a reward function logs, and the check that stops a run if most completions fail."""

import contextlib
import logging
import re
import statistics
from collections import Counter, deque
from collections.abc import Sequence

from prometheus_reward.errors import JudgeError
from prometheus_reward.judging import Breakdown
from prometheus_reward.rewards.scoring import Outcome, RewardRow
from prometheus_reward.rows import Conversation, Task
from prometheus_reward.runtime import printable

logger = logging.getLogger(__name__)

# MLflow, the strictest of the trackers, refuses a name with other characters, or with more than 250.
_NOT_IN_A_NAME = re.compile(r"[^\w:-]+")
_MAX_NAME = 200


def metrics(outcomes: Sequence[Outcome], rows: Sequence[RewardRow], every_criterion: bool) -> dict[str, float]:
    """Return a batch's metrics by name. One that is undefined for this batch is left out."""
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    empty, forged = failures.count("empty"), failures.count("forged_verdict")
    figures = {
        "failed/empty": empty / len(outcomes),
        "failed/forged_verdict": forged / len(outcomes),
        "failed/unreadable": (len(failures) - empty - forged) / len(outcomes),
        "unjudged": sum(outcome.error is not None for outcome in outcomes) / len(outcomes),
        "with_appeals": sum(bool(outcome.appeals) for outcome in outcomes) / len(outcomes),
    }
    if masses := [outcome.label_mass for outcome in outcomes if outcome.label_mass is not None]:
        figures["label_mass"] = statistics.fmean(masses)
    rewards = [outcome.reward for outcome in outcomes if outcome.reward is not None]
    lengths = [
        len(row.answer.text)
        for row, outcome in zip(rows, outcomes, strict=True)
        if outcome.reward is not None and isinstance(row.answer, Conversation)
    ]
    with contextlib.suppress(statistics.StatisticsError):  # There are too few rewards, or they are all equal.
        figures["mean"] = statistics.fmean(rewards)
        figures["spread"] = statistics.pstdev(rewards)
        figures["length_correlation"] = statistics.correlation(rewards, lengths)

    # Add the mean reward under each weighted rubric and each tag, and how often each criterion is met.
    breakdown = Breakdown()
    for row, outcome in zip(rows, outcomes, strict=True):
        if isinstance(row.task, Task):
            breakdown.add(row.task.prompt, outcome.rubrics, outcome.criteria)
    for kind, means in breakdown.means(every_criterion).items():
        for name, mean in means.items():
            figures[f"{kind}/{_NOT_IN_A_NAME.sub(' ', name)[:_MAX_NAME].strip()}"] = mean
    return figures


def columns(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """Return the columns to show beside the completions in TRL's table of them."""
    return {
        "critique": [outcome.critique for outcome in outcomes],
        "parts": [_parts_in_words(outcome) for outcome in outcomes],
        "appeals": ["\n".join(outcome.appeals) for outcome in outcomes],
        "failure": [outcome.failure or "" for outcome in outcomes],
        "error": [outcome.error or "" for outcome in outcomes],
    }


def _parts_in_words(outcome: Outcome) -> str:
    lines = [f"{reward:.2f} {name}" for name, reward in outcome.rubrics.items()]
    lines += [f"{each.met:.2f} {each.text} ({each.points:+g})" for each in outcome.criteria]
    return "\n".join(lines)


class FailureWatch:
    """A count of the failures among the last `window` rows, or among the last batch if that is larger."""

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
        """Log the 1st, 2nd, 4th, 8th... error of each kind, since a missing reward doesn't say why it is missing."""
        for error in (outcome.error for outcome in outcomes if outcome.error and not outcome.failure):
            kind = error.partition(":")[0]
            self._errors[kind] += 1
            if (count := self._errors[kind]).bit_count() == 1:
                logger.warning("A completion was not judged (%d so far like it): %.500s", count, printable(error))
