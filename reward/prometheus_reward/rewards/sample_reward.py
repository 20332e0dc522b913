"""The reward for trainers that ask about one sample at a time, and need a number for each."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.judge import Judge
from prometheus_reward.judging import connected
from prometheus_reward.rewards.failure_watch import FailureWatch
from prometheus_reward.rewards.reward import BaseJudgeReward
from prometheus_reward.rewards.rollout import Sampled
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.rows import Text, WeightedRubrics
from prometheus_reward.runtime import Ranks, loop, printable

logger = logging.getLogger(__name__)

# Samples arrive as they end, so a rollout's empty ones all come first, and those that were cut off all come last.
_WINDOW, _MIN_ROWS = 4096, 1024


@dataclass(frozen=True)
class Scored:
    reward: float
    logs: dict[str, float]
    """With the same keys for every sample."""


class SampleReward(BaseJudgeReward):
    """It takes the options of `JudgeReward`, but for those that need a whole group. Calls that overlap share batches.

    A row that can't be judged gets the lowest reward, which its whole group shares, and is logged. Where the judge is
    at fault, the call raises: any number would be charged to one completion.
    """

    def __init__(self, judge: Judge, *, max_failure_rate: float = 0.5, **options: Any) -> None:
        super().__init__(judge, **options)
        if self._needs_whole_groups:
            raise InputError(
                "This trainer asks about one sample at a time, so `criteria_dropout` and comparisons within a group "
                "are not available. A pairwise reward needs a `baseline_column`."
            )
        self._failure_watch = FailureWatch(max_failure_rate, _WINDOW, _MIN_ROWS)
        self._unjudged: Counter[str] = Counter()
        self.stopped_by: str | None = None
        """Once most rows have failed. It lasts, since these trainers may carry on after one error."""

    @loop.in_background
    async def score(self, row: Mapping[str, Any], completion: Text, sampled: Sampled | None = None) -> Scored:
        """`row` has the prompt and the dataset's other columns. `sampled` is what the policy's tokenizer tells."""
        if self.stopped_by:
            raise JudgeError(self.stopped_by)
        self._check_columns(row)
        own = self._row(dict(row), completion, origin=[], sampled=sampled)
        judge = await connected(self.judge)
        judge.engine.share_with_other_clients()
        scoring = self._scoring([own])
        results: Any = await scoring.judge(judge, Ranks(together=False))
        [outcome] = scoring.outcomes(results)
        if outcome.is_judges_error:
            raise JudgeError(f"The judge failed on a sample, which therefore has no reward: {outcome.error}")
        self._watch(outcome)
        reward = self._reward(own, outcome)
        return Scored(self.failure_reward if reward is None else reward, self._logs(outcome))

    def _watch(self, outcome: Outcome) -> None:
        if outcome.error:
            cause = outcome.error.partition(":")[0]
            self._unjudged[cause] += 1
            count = self._unjudged[cause]
            if count.bit_count() == 1:  # The 1st, 2nd, 4th and so on.
                logger.warning("Unjudged samples, given the lowest reward: %d with %s", count, printable(outcome.error))
        try:
            self._failure_watch.check([outcome])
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
