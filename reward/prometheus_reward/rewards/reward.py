"""The judge as a TRL reward function.

A call has two halves, so that a trainer can do other work between them:

1. Submit: read the rows, exchange them between the ranks, and start the judge on this rank's share.
2. Collect: wait for the judge, exchange the outcomes, log them, and subtract the penalties.

Our trainers call `submit` and `collect`. Any other trainer calls the reward itself, which does both.
"""

import asyncio
import time
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.judge import Judge
from prometheus_reward.judging import Method, check_method, connected, is_empty
from prometheus_reward.rewards import monitoring, scoring
from prometheus_reward.rewards.monitoring import FailureWatch
from prometheus_reward.rewards.row_tasks import DatasetColumns, with_criteria_dropped
from prometheus_reward.rewards.sampled_batch import Sampled, SampledBatch
from prometheus_reward.rewards.scoring import Outcome, RewardRow, Scoring
from prometheus_reward.rows import (
    ColumnMap,
    Conversation,
    MaybeAnswer,
    MaybeTask,
    Rubric,
    RubricChoice,
    RubricLike,
    Task,
    Text,
    answer_of,
    baseline_of,
    column,
    lowest_reward,
    rubrics_in,
    task_of_row,
)
from prometheus_reward.runtime import Ranks, loop


@dataclass(frozen=True)
class _Share:
    """The outcomes of the rows that one rank judged, and how long that took."""

    outcomes: list[Outcome]
    seconds: float


@dataclass(frozen=True)
class _Submission:
    """Rows that the judge is working on."""

    rows: list[RewardRow]
    """The rows of all ranks, since a trainer may split a prompt's group between them."""
    own: slice
    """Which of `rows` came from this rank. The share that this rank judges may be a different one."""
    ranks: Ranks
    batch: SampledBatch | None
    work: Future[_Share]


class BaseJudgeReward:
    """The options and steps that all forms of the reward function share. The forms differ in how they wait.

    Args:
        rubric: A rubric or a checklist for all rows. Without it, a row is judged by its own, or else on helpfulness.
        rubrics: Several rubrics and their weights, with "own" for the row's own. The reward is the weighted mean.
        columns: Our name for a column or for a checklist item's key, and the dataset's name or path for it, as in
            {"rubric": "extra_info.checklist"}. An empty path leaves the column out.
        negative_points: Whether a checklist's negative items are "faults" or "requirements", where that is in doubt.
        criteria_dropout: The share of a checklist's criteria that is left out, drawn once for each group.
        method: "absolute" gives the expected grade, and "pairwise" a win probability, both from 0 to 1.
        baseline_column: The column with the completion to beat. Without it, pairwise compares within each group.
        length_penalty: What a completion of `length_limit` tokens or more loses; shorter ones lose in proportion.
        missing_eos_penalty: What a completion loses if it doesn't end with `eos_token_id`.
        failure_penalty: How far below the worst honest reward a failed completion lies.
        max_failure_rate: The share of recent rows that may fail before the run stops.
        name: The prefix of the logged metrics.
    """

    _TRAINERS_COLUMNS: tuple[str, ...] = ()
    """Columns that the trainer itself gives a meaning, so that they aren't reported as unused."""

    def __init__(
        self,
        judge: Judge,
        rubric: RubricLike | None = None,
        *,
        rubrics: Mapping[Any, float] | str | None = None,
        columns: Mapping[str, str | None] | Sequence[str] | None = None,
        negative_points: str | None = None,
        criteria_dropout: float = 0.0,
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
        if baseline_column is not None and method != "pairwise":
            raise InputError("`baseline_column` is for pairwise rewards. Pass method='pairwise' too.")
        if min(length_penalty, missing_eos_penalty, failure_penalty) < 0 or length_limit < 1:
            raise InputError(
                "Penalties are subtracted, so they can't be negative, and `length_limit` must be positive."
            )
        if missing_eos_penalty and eos_token_id is None:
            raise InputError("`missing_eos_penalty` needs the policy's `eos_token_id`.")
        if not 0 <= criteria_dropout < 1:
            raise InputError(f"`criteria_dropout` is a share, from 0 to under 1, not {criteria_dropout}.")
        self.judge = judge
        choice = RubricChoice(rubric, rubrics, negative_points)
        self.rubric = choice.load()
        self.column_map = ColumnMap.of(columns, choice)
        read_elsewhere = [baseline_column or "", *self._TRAINERS_COLUMNS]
        self.dataset_columns: DatasetColumns | None = DatasetColumns(self.column_map, read_elsewhere)
        """A recipe sets this to None, since it has checked and reported the columns already."""
        if criteria_dropout and all(isinstance(each, Rubric) for each in rubrics_in(self.rubric)):
            raise InputError("`criteria_dropout` drops criteria of a checklist, but the rubric isn't one.")
        self.criteria_dropout = criteria_dropout
        self.method = method
        self.baseline_column = baseline_column
        self.length_penalty = length_penalty
        self.length_limit = length_limit
        self.missing_eos_penalty = missing_eos_penalty
        self.eos_token_ids = {eos_token_id} if isinstance(eos_token_id, int) else set(eos_token_id or ())
        self.failure_penalty = failure_penalty
        # A failure gets no more than an honest completion with every penalty, so that it is no way to dodge them.
        self.failure_reward = 0.0 - length_penalty - missing_eos_penalty - failure_penalty
        self.__name__ = name  # TRL logs a reward function under this name.
        self._failure_watch = FailureWatch(max_failure_rate)

    @property
    def needs_groups(self) -> bool:
        """Whether completions are compared within their groups."""
        return self.method == "pairwise" and self.baseline_column is None

    @property
    def _needs_whole_groups(self) -> bool:
        """Whether a completion's reward depends on the others of its group, as it also does under dropout."""
        return self.needs_groups or self.criteria_dropout > 0

    @property
    def _scoring(self) -> Scoring:
        if self.method == "absolute":
            return scoring.by_grades
        return scoring.within_groups if self.needs_groups else scoring.against_baseline

    # Submitting

    def submit(self, batch: SampledBatch, columns: Mapping[str, Any]) -> None:
        """Start judging a trainer's batch, unless that has begun, and return at once. Every rank must call it."""
        if self not in batch.submissions:
            batch.submissions[self] = self._submit(batch, batch.prompts, batch.completions, columns)

    def _submit(
        self,
        batch: SampledBatch | None,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        columns: Mapping[str, Any],
    ) -> _Submission:
        """Read the rows, exchange them between the ranks, and start the judge on this rank's share of them."""
        ranks = self._ranks(batch, columns)
        rows_by_rank = ranks.gather_from(lambda: [self._read_rows(batch, prompts, completions, columns)])
        rows = [row for of_one_rank in rows_by_rank for row in of_one_rank]
        first_own = sum(map(len, rows_by_rank[: ranks.rank]))
        if self.criteria_dropout and (batch is None or batch.is_training):
            rows = with_criteria_dropped(rows, self.criteria_dropout, self.judge.seed)
        if self.needs_groups:
            scoring.require_opponents(rows)
        work = loop.submit(self._judge_share(rows, ranks))
        return _Submission(rows, slice(first_own, first_own + len(prompts)), ranks, batch, work)

    def _ranks(self, batch: SampledBatch | None, columns: Mapping[str, Any]) -> Ranks:
        """Return the ranks that make this call together. Outside a trainer, a process works alone."""
        # TRL passes `trainer_state`. A user's wrapper may leave it out, but groups must still be made whole.
        return Ranks(together="trainer_state" in columns or (self._needs_whole_groups and batch is not None))

    async def _judge_share(self, rows: list[RewardRow], ranks: Ranks) -> _Share:
        started = time.perf_counter()
        outcomes = await self._scoring(await connected(self.judge), rows, ranks)
        return _Share(outcomes, time.perf_counter() - started)

    # Reading the trainer's rows

    def _read_rows(
        self,
        batch: SampledBatch | None,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        columns: Mapping[str, Any],
    ) -> list[RewardRow]:
        completions = column("completions", completions, len(prompts))
        self._check_columns(columns)
        # TRL passes the dataset's columns among other keyword arguments.
        by_row = {
            name: values
            for name, values in columns.items()
            if isinstance(values, list | tuple) and len(values) == len(prompts)
        }
        origins = batch.origins(prompts, completions) if batch else None
        rows = []
        for i, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            row = {name: values[i] for name, values in by_row.items()} | {"prompt": prompt}
            origin = origins[i] if origins else []
            rows.append(self._row(row, completion, origin, batch.rows[origin[0]] if batch else None))
        return rows

    def _check_columns(self, columns: Container[str]) -> None:
        if self.baseline_column is not None and self.baseline_column not in columns:
            raise InputError(f"The dataset has no column {self.baseline_column!r}, which `baseline_column` names.")
        if (self.length_penalty or self.missing_eos_penalty) and "completion_ids" not in columns:
            raise InputError("The penalties need `completion_ids`, as TRL and our reward manager for verl pass them.")

    def _row(self, row: dict[str, Any], completion: Text, origin: list[int], sampled: Sampled | None) -> RewardRow:
        prompt = row["prompt"]
        if sampled:
            row = row | {"tools": sampled.tools}
        baseline: MaybeAnswer = Conversation(())
        if self.baseline_column:
            baseline = baseline_of(row[self.baseline_column], prompt, self.judge.reasoning_opened)
        return RewardRow(
            task=self.task_of(row),
            answer=self._answer(prompt, completion, sampled),
            baseline=baseline,
            penalty=self._penalty(row.get("completion_ids", [])),
            origin=origin,
        )

    def task_of(self, row: Mapping[str, Any]) -> MaybeTask:
        """Return the prompt, rubric and reference that a dataset's row is judged by, or why they can't be read."""
        return self.dataset_columns.task(row, self.rubric) if self.dataset_columns else task_of_row(row, self.rubric)

    def _answer(self, prompt: Text, completion: Text, sampled: Sampled | None) -> MaybeAnswer:
        """Return the answer that was read from the sampled tokens, or else the one in the completion's text."""
        if sampled:
            # A user's wrapper may have changed the completion, but no change makes up for an empty answer.
            was_empty = isinstance(sampled.answer, Conversation) and is_empty(sampled.answer)
            if was_empty or completion == sampled.completion:
                return sampled.answer
        return answer_of(completion, prompt, self.judge.reasoning_opened)

    def _penalty(self, tokens: Sequence[int]) -> float:
        penalty = self.length_penalty * min(1, len(tokens) / self.length_limit)
        if len(tokens) == 0 or tokens[-1] not in self.eos_token_ids:
            penalty += self.missing_eos_penalty
        return penalty

    # Collecting

    def _submission_of(self, batch: SampledBatch, columns: Mapping[str, Any]) -> _Submission:
        """Return the submission to collect. If another reward function has edited the rows, they are judged anew."""
        if early := batch.submissions.pop(self, None):
            if all(early.ranks.gather([batch.is_unedited])):
                return early
            early.work.cancel()
        return self._submit(batch, batch.prompts, batch.completions, columns)

    def _rewards(
        self, submission: _Submission, shares: list[_Share], asked_at: float, columns: Mapping[str, Any]
    ) -> list[float | None]:
        """Turn the outcomes of all ranks into the rewards for this rank's rows, and report them to the trainer."""
        rows, own = submission.rows, submission.own
        outcomes = [outcome for share in shares for outcome in share.outcomes]
        outcomes = scoring.with_judge_errors_shared(outcomes, rows)
        self._failure_watch.log_errors(outcomes)
        self._failure_watch.add(outcomes)
        self._failure_watch.check()

        # TRL passes two functions to log with. Metrics cover all ranks, and extra columns only this rank's rows.
        if rows and (log_metric := columns.get("log_metric")):
            has_no_own_rubrics = None not in rubrics_in(self.rubric)
            metrics = monitoring.metrics(outcomes, rows, every_criterion=has_no_own_rubrics)
            metrics["seconds"] = max(share.seconds for share in shares)
            metrics["wait_seconds"] = time.perf_counter() - asked_at
            for name, value in metrics.items():
                log_metric(f"{self.__name__}/{name}", value)
        if log_extra := columns.get("log_extra"):
            for name, values in monitoring.columns(outcomes[own]).items():
                log_extra(f"{self.__name__}/{name}", values)

        if batch := submission.batch:
            batch.needs_groups |= self.needs_groups
            for row, outcome in zip(rows[own], outcomes[own], strict=True):
                batch.report(row.origin, outcome)
        return list(map(self._reward, rows[own], outcomes[own]))

    def _reward(self, row: RewardRow, outcome: Outcome) -> float | None:
        """Return the reward after penalties: the lowest one if the completion failed, and None if it is unjudged."""
        if not outcome.failure:
            return None if outcome.reward is None else outcome.reward - row.penalty
        if self.method == "absolute" and isinstance(row.task, Task):
            # A checklist's faults can take an honest reward below 0, and failing must be no way to dodge them.
            return self.failure_reward + lowest_reward(row.task.rubric)
        return self.failure_reward


class JudgeReward(BaseJudgeReward):
    """A reward function for `PPOTrainer`, `GRPOTrainer` and `RLOOTrainer`. See `BaseJudgeReward` for the options."""

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float | None]:
        return self._wait_for(self._submit(SampledBatch.current, prompts, completions, columns), columns)

    def collect(self, batch: SampledBatch, /, prompts: Any, completions: Any, **columns: Any) -> list[float | None]:
        """Return the rewards for a batch of one of our trainers, which may have been submitted already."""
        return self._wait_for(self._submission_of(batch, columns), columns)

    def _wait_for(self, submission: _Submission, columns: Mapping[str, Any]) -> list[float | None]:
        asked_at = time.perf_counter()
        shares = submission.ranks.gather_from(lambda: [loop.wait(submission.work)])
        return self._rewards(submission, shares, asked_at, columns)


class AsyncJudgeReward(BaseJudgeReward):
    """An async `JudgeReward`, for TRL's AsyncGRPO or to overlap with other async rewards. Each rank works alone."""

    async def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any
    ) -> list[float | None]:
        return await self._wait_for(self._submit(SampledBatch.current, prompts, completions, columns), columns)

    async def collect(
        self, batch: SampledBatch, /, prompts: Any, completions: Any, **columns: Any
    ) -> list[float | None]:
        """Return the rewards for a batch of one of our trainers, which may have been submitted already."""
        return await self._wait_for(self._submission_of(batch, columns), columns)

    async def _wait_for(self, submission: _Submission, columns: Mapping[str, Any]) -> list[float | None]:
        asked_at = time.perf_counter()
        return self._rewards(submission, [await asyncio.wrap_future(submission.work)], asked_at, columns)

    def _ranks(self, batch: SampledBatch | None, columns: Mapping[str, Any]) -> Ranks:
        if self._needs_whole_groups and super()._ranks(batch, columns).size > 1:
            raise InputError(
                "This trainer may split a group across ranks, which only `JudgeReward` can follow. Use it."
            )
        return Ranks(together=False)
