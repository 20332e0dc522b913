"""The judge as a TRL reward function."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.judge import Judge, check_method
from prometheus_reward.judging import Answer, MaybeTask, Method
from prometheus_reward.rewards import logs
from prometheus_reward.rewards.scoring import Absolute, AgainstBaseline, Outcome, Scoring, WithinGroup, blend
from prometheus_reward.rows import Rubric, RubricLike, Text, answer_of, column, task_of_row
from prometheus_reward.runtime import Ranks, loop

# A run stops when too many of its latest rows failed, once it has seen enough of them to tell.
_FAILURE_WINDOW, _FAILURE_MIN_ROWS = 128, 32


@dataclass(frozen=True)
class _Row:
    tasks: list[MaybeTask]
    """One for each rubric."""
    answer: Answer
    baseline: Answer
    penalty: float


class BaseJudgeReward:
    """What the two forms of the reward function share.

    Args:
        rubric: For all rows. Without it, each row's `rubric` column, else helpfulness.
        rubrics: Several rubrics with their weights. The reward is the weighted mean.
        method: "absolute" gives the expected grade, and "pairwise" a win probability, both from 0 to 1.
        baseline_column: The column with the completion to beat. Without it, pairwise compares within each group.
        length_penalty: What a completion of `length_limit` tokens or more loses; shorter ones lose in proportion.
        missing_eos_penalty: What a completion loses if it doesn't end with `eos_token_id`.
        failure_penalty: How far below the worst honest reward a failed completion lies.
        max_failure_rate: The share of recent rows that may fail before the run stops.
        name: The prefix of the logged metrics.
    """

    def __init__(
        self,
        judge: Judge,
        rubric: RubricLike | None = None,
        *,
        rubrics: Mapping[Any, float] | None = None,
        method: Method = "absolute",
        baseline_column: str | None = None,
        length_penalty: float = 0.0,
        length_limit: int = 1024,
        missing_eos_penalty: float = 0.0,
        eos_token_id: int | Sequence[int] | None = None,
        failure_penalty: float = 0.0,
        max_failure_rate: float = 0.5,
        name: str = "judge",
    ) -> None:
        check_method(method)
        if rubric is not None and rubrics is not None:
            raise InputError("Pass `rubric` or `rubrics`, not both.")
        if rubrics is not None and not (rubrics and all(0 < weight < math.inf for weight in rubrics.values())):
            raise InputError("`rubrics` needs at least one rubric, and a positive weight for each.")
        if baseline_column is not None and method != "pairwise":
            raise InputError("`baseline_column` is for pairwise rewards. Pass method='pairwise' too.")
        if min(length_penalty, missing_eos_penalty, failure_penalty) < 0 or length_limit < 1:
            raise InputError(
                "Penalties are subtracted, so they can't be negative, and `length_limit` must be positive."
            )
        if missing_eos_penalty and eos_token_id is None:
            raise InputError("`missing_eos_penalty` needs the policy's `eos_token_id`.")
        weighted = rubrics.items() if rubrics else [(rubric, 1.0)]
        self.rubrics = [None if each is None else Rubric.load(each) for each, _ in weighted]
        self.weights = [weight / sum(weight for _, weight in weighted) for _, weight in weighted]
        self.judge, self.method, self.baseline_column = judge, method, baseline_column
        self.length_penalty, self.length_limit = length_penalty, length_limit
        self.missing_eos_penalty, self.max_failure_rate = missing_eos_penalty, max_failure_rate
        self.eos_token_ids = {eos_token_id} if isinstance(eos_token_id, int) else set(eos_token_id or ())
        # Below any honest completion with every penalty, so that failing is no way to dodge them.
        self.failure_reward = 0.0 - length_penalty - missing_eos_penalty - failure_penalty
        self.failure_penalty, self.__name__ = failure_penalty, name
        self._recent: deque[str | None] = deque(maxlen=_FAILURE_WINDOW)

    @property
    def needs_groups(self) -> bool:
        return self.method == "pairwise" and self.baseline_column is None

    def _rows(self, prompts: Sequence[Text], completions: Sequence[Text], columns: Mapping[str, Any]) -> list[_Row]:
        completions = column("completions", completions, len(prompts))
        if self.baseline_column is not None and self.baseline_column not in columns:
            raise InputError(f"The dataset has no column {self.baseline_column!r}, which `baseline_column` names.")
        if (self.length_penalty or self.missing_eos_penalty) and "completion_ids" not in columns:
            raise InputError("The penalties need `completion_ids`, as TRL passes them.")
        lists = {name: values for name, values in columns.items() if isinstance(values, list | tuple)}
        rows = []
        for i, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = {name: values[i] for name, values in lists.items() if len(values) == len(prompts)}
            tasks = [task_of_row(row | {"prompt": prompt}, rubric) for rubric in self.rubrics]
            baseline = answer_of(row[self.baseline_column]) if self.baseline_column else ""
            if isinstance(prompt, str) and isinstance(completion, str) and prompt.rstrip().endswith("<think>"):
                completion = f"<think>{completion}"  # Unless it closes the block, it has given no answer.
            rows.append(_Row(tasks, answer_of(completion), baseline, self._penalty(row.get("completion_ids", []))))
        return rows

    def _penalty(self, tokens: Sequence[int]) -> float:
        ended = len(tokens) > 0 and tokens[-1] in self.eos_token_ids
        return self.length_penalty * min(1, len(tokens) / self.length_limit) + self.missing_eos_penalty * (not ended)

    def _scorings(self, rows: list[_Row]) -> list[Scoring]:
        answers, baselines = [row.answer for row in rows], [row.baseline for row in rows]
        by_rubric = [[row.tasks[i] for row in rows] for i in range(len(self.rubrics))]
        if self.method == "absolute":
            return [Absolute(tasks, answers) for tasks in by_rubric]
        if self.needs_groups:
            return [WithinGroup(tasks, answers) for tasks in by_rubric]
        return [AgainstBaseline(tasks, answers, baselines) for tasks in by_rubric]

    async def _judge(self, scorings: list[Scoring], ranks: Ranks) -> list[tuple[int, Any]]:
        """This rank's share of the judgments, each with its scoring's index."""
        judging = await self.judge.connected()
        shares: list[Any] = await loop.gather(each.judge(judging, ranks) for each in scorings)
        return [(i, result) for i, share in enumerate(shares) for result in share]

    def _outcomes(self, scorings: list[Scoring], results: list[tuple[int, Any]]) -> list[Outcome]:
        by_rubric = [each.outcomes([r for i, r in results if i == index]) for index, each in enumerate(scorings)]
        outcomes = [blend(each, self.weights) for each in zip(*by_rubric, strict=True)]
        self._stop_if_failing(outcomes)
        return outcomes

    def _stop_if_failing(self, outcomes: list[Outcome]) -> None:
        latest = [outcome.failure or outcome.error for outcome in outcomes]
        self._recent.extend(latest)
        recent = max(latest, self._recent, key=len)
        causes = Counter(filter(None, recent))
        if len(recent) >= _FAILURE_MIN_ROWS and causes.total() > self.max_failure_rate * len(recent):
            message = f"{causes.total()} of the last {len(recent)} completions failed, so the rewards mean little."
            self._recent.clear()
            raise JudgeError(
                f"{message} The commonest cause: {causes.most_common(1)[0][0]}. Mend that, or raise `max_failure_rate`."
            )

    def _finish(
        self, rows: list[_Row], outcomes: list[Outcome], own: slice, seconds: float, columns: Mapping[str, Any]
    ) -> list[float | None]:
        if log_metric := columns.get("log_metric"):
            for name, value in logs.metrics(outcomes, [row.answer for row in rows], seconds).items():
                log_metric(f"{self.__name__}/{name}", value)
        if log_extra := columns.get("log_extra"):
            for name, values in logs.columns(outcomes[own]).items():
                log_extra(f"{self.__name__}/{name}", values)
        return [
            self.failure_reward if outcome.failure else None if outcome.reward is None else outcome.reward - row.penalty
            for row, outcome in zip(rows[own], outcomes[own], strict=True)
        ]


class JudgeReward(BaseJudgeReward):
    """A reward function for `PPOTrainer`, `GRPOTrainer` and `RLOOTrainer`. See `BaseJudgeReward` for the options."""

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
        started = time.perf_counter()
        # A trainer calls us on every rank, and a prompt's group may be split between them.
        ranks = Ranks(together="trainer_state" in columns)
        placed = ranks.gather([(ranks.rank, row) for row in self._rows(prompts, completions, columns)])
        rows, start = [row for _, row in placed], sum(rank < ranks.rank for rank, _ in placed)
        scorings = self._scorings(rows)
        outcomes = self._outcomes(scorings, ranks.gather_from(lambda: loop.run(self._judge(scorings, ranks))))
        return self._finish(rows, outcomes, slice(start, start + len(prompts)), time.perf_counter() - started, columns)


class AsyncJudgeReward(BaseJudgeReward):
    """The same reward without collectives, for TRL's AsyncGRPO and to overlap with other async rewards."""

    async def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[float | None]:
        started = time.perf_counter()
        if self.needs_groups and Ranks(together="trainer_state" in columns).size > 1:
            raise InputError(
                "This trainer may split a group across ranks, which only `JudgeReward` can follow. Use it."
            )
        rows = self._rows(prompts, completions, columns)
        scorings = self._scorings(rows)
        results = await asyncio.wrap_future(loop.submit(self._judge(scorings, Ranks(together=False))))
        return self._finish(
            rows, self._outcomes(scorings, results), slice(None), time.perf_counter() - started, columns
        )
