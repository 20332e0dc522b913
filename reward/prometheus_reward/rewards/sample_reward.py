"""The reward for trainers that ask about one sample at a time, and need a number for each."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import Failure, InputError, JudgeError
from prometheus_reward.judge import Judge
from prometheus_reward.judging import connected
from prometheus_reward.rewards.monitoring import FailureWatch
from prometheus_reward.rewards.reward import BaseJudgeReward
from prometheus_reward.rewards.sampled_batch import Sampled
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.rows import Checklist, MaybeAnswer, MaybeTask, Text, WeightedRubrics, rubrics_in
from prometheus_reward.runtime import Allowance, Ranks, loop

logger = logging.getLogger(__name__)

# Samples arrive as they finish, so a rollout's empty ones all come first, and say nothing of the rest. The failure rate
# therefore counts only after more samples than a rollout has, or once the rest have had time to arrive.
_WINDOW = 32768
_SECONDS_FOR_A_ROLLOUT, _MIN_ROWS = 600, 1024
_SECONDS_BETWEEN_LOGS = 60
# Each criterion is a prompt of its own, with a copy of the row's tokens. At most this many characters of such prompts
# are in memory at a time, which is enough for thousands of usual rows.
_CHARACTERS_IN_PROGRESS = 2**25
_CHARACTERS_OF_OUR_WORDING = 2000


class SampleNotJudged(JudgeError):
    """The judge's server keeps failing on one sample, although it answers for others."""


@dataclass(frozen=True)
class Scored:
    """A sample's reward, and the figures to log for it. Every sample's `logs` has the same keys."""

    reward: float
    logs: dict[str, float]


class SampleReward(BaseJudgeReward):
    """A reward for single samples, with those options of `JudgeReward` that need no group. Calls share batches.

    A row that can't be judged is logged and gets the lowest reward, which is harmless since its whole group does too.
    Where the judge is at fault the call raises, because any number would be charged to one completion.
    """

    _TRAINERS_COLUMNS = ("label", "ground_truth", "reward_model", "extra_info", "raw_prompt")

    def __init__(self, judge: Judge, *, max_failure_rate: float = 0.5, **options: Any) -> None:
        super().__init__(judge, **options)
        if self._needs_whole_groups:
            raise InputError(
                "This trainer asks about one sample at a time, so `criteria_dropout` and comparisons within a group "
                "are not available. A pairwise reward needs a `baseline_column`."
            )
        self._failure_watch = FailureWatch(max_failure_rate, _WINDOW)
        self._in_progress = Allowance(_CHARACTERS_IN_PROGRESS)
        self._first_result_at: float | None = None
        self._logged_at = time.monotonic()
        self._since_last_log: Counter[str] = Counter()
        self.stopped_by: str | None = None
        """The error, once too many rows have failed. Every later call raises it, since a trainer may ignore one."""

    @loop.in_background
    async def score(self, row: Mapping[str, Any], completion: Text, sampled: Sampled | None = None) -> Scored:
        """Judge one completion. `row` has the prompt and the dataset's other columns, and `sampled` its answer."""
        if self.stopped_by:
            raise JudgeError(self.stopped_by)
        self._check_columns(row)
        own = self._row(dict(row), completion, origin=[], sampled=sampled)
        judge = await connected(self.judge)
        judge.backend.share_with_other_clients()
        async with self._in_progress.taking(_size_of(own.task, own.answer)):
            [outcome] = await self._scoring(judge, [own], Ranks(together=False))
        self._log_rates(outcome)
        self._stop_if_most_fail(outcome)
        if outcome.is_judges_error:
            raise SampleNotJudged(f"The judge failed on a sample, which therefore has no reward: {outcome.error}")
        self._failure_watch.log_errors([outcome])
        reward = self._reward(own, outcome)
        return Scored(self.failure_reward if reward is None else reward, self._logs(outcome))

    def _log_rates(self, outcome: Outcome) -> None:
        """Log the failure rates now and then, since verl logs a reward's extra keys only in validation."""
        counts = self._since_last_log
        counts.update(samples=1, failed=bool(outcome.failure), unjudged=bool(outcome.error))
        counts.update(appeals=bool(outcome.appeals))
        if time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LOGS:
            rates = [f"{counts[name] / counts['samples']:.1%}" for name in ("failed", "unjudged", "appeals")]
            logger.warning(
                "Of the last %d samples, %s failed, %s were unjudged and %s had appeals.", counts["samples"], *rates
            )
            self._logged_at = time.monotonic()
            counts.clear()

    def _stop_if_most_fail(self, outcome: Outcome) -> None:
        if self._first_result_at is None:
            self._first_result_at = time.monotonic()
        has_waited = time.monotonic() - self._first_result_at >= _SECONDS_FOR_A_ROLLOUT
        self._failure_watch.add([outcome])
        try:
            self._failure_watch.check(min_rows=_MIN_ROWS if has_waited else _WINDOW)
        except JudgeError as error:
            self.stopped_by = str(error)
            raise

    def _logs(self, outcome: Outcome) -> dict[str, float]:
        logs = {
            "failed": float(outcome.failure is not None),
            "unjudged": float(outcome.error is not None),
            "with_appeals": float(bool(outcome.appeals)),
        }
        if isinstance(self.rubric, WeightedRubrics):
            logs |= {f"rubric_{name}": outcome.rubrics.get(name, 0.0) for name in self.rubric.names}
        return logs


def _size_of(task: MaybeTask, answer: MaybeAnswer) -> int:
    """Estimate how many characters the judge's prompts for this sample have."""
    if isinstance(task, Failure) or isinstance(answer, Failure):
        return 0
    prompts = sum(len(each.criteria) if isinstance(each, Checklist) else 1 for each in rubrics_in(task.rubric))
    texts = [each.text for each in (task.prompt, task.reference, answer) if each]
    return prompts * (_CHARACTERS_OF_OUR_WORDING + sum(map(len, texts)))
