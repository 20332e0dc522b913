"""What a reward function logs, and stopping a run in which most completions fail."""

import contextlib
import logging
import re
import statistics
from collections import Counter, deque
from collections.abc import Sequence

from prometheus_reward.errors import JudgeError
from prometheus_reward.judging import Breakdown
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.rows import Conversation, MaybeAnswer, MaybeTask, Task
from prometheus_reward.runtime import printable

logger = logging.getLogger(__name__)


# MLflow, the strictest of the trackers, refuses other characters and names over 250.
_NOT_IN_A_NAME = re.compile(r"[^\w:-]+")
_MAX_NAME = 200


def metrics(outcomes: Sequence[Outcome], answers: Sequence[MaybeAnswer]) -> dict[str, float]:
    """A batch's figures. One that the batch doesn't define is left out."""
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
        len(answer.text)
        for answer, outcome in zip(answers, outcomes, strict=True)
        if outcome.reward is not None and isinstance(answer, Conversation)
    ]
    with contextlib.suppress(statistics.StatisticsError):  # Too few rewards, or all equal.
        figures["mean"] = statistics.fmean(rewards)
        figures["spread"] = statistics.pstdev(rewards)
        figures["length_correlation"] = statistics.correlation(rewards, lengths)
    return figures


def breakdown(outcomes: Sequence[Outcome], tasks: Sequence[MaybeTask], every_criterion: bool) -> dict[str, float]:
    """The mean reward under each weighted rubric and each tag, and how often each criterion is met."""
    parts = Breakdown()
    for outcome, task in zip(outcomes, tasks, strict=True):
        if isinstance(task, Task):
            parts.add(task.prompt, outcome.rubrics, outcome.criteria)
    figures = {}
    for kind, means in parts.means(every_criterion).items():
        for name, mean in means.items():
            figures[f"{kind}/{_NOT_IN_A_NAME.sub(' ', name)[:_MAX_NAME].strip()}"] = mean
    return figures


def columns(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """What stands beside each logged completion."""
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
