"""Checks before the first step, so that a slip costs seconds and not a day of wrong rewards."""

import itertools
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

from prometheus_reward import AsyncJudgeReward, Grade, InputError, Verdict
from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.rewards import GROUP_OF_ONE, BaseJudgeReward
from prometheus_reward.rows import RUBRIC_COLUMNS, answer_of, task_of_row
from prometheus_reward.runtime import Ranks, loop

logger = logging.getLogger(__name__)
Row = Mapping[str, Any]

_ROWS_CHECKED = 2000
_MAX_BAD_SHARE = 0.1


def check_reward(reward: BaseJudgeReward, dataset: Any, args: Any) -> None:
    """Check the columns, the rubric, the length budget and the judge. All ranks pass or fail together."""
    if reward.needs_groups and args.num_generations == 1:
        raise InputError(GROUP_OF_ONE)
    if args.world_size > 1:
        _check_for_several_ranks(reward, args.ddp_timeout)
    rows = _sample_of(dataset)
    for column in ("prompt", reward.baseline_column):
        if column and column not in rows[0]:
            raise InputError(f"The dataset has no column {column!r}. Its columns are: {', '.join(rows[0])}.")
    Ranks().gather_from(lambda: _check_judge(reward, rows, args.max_completion_length or 0))


def _check_for_several_ranks(reward: BaseJudgeReward, ddp_timeout: float) -> None:
    if isinstance(reward, AsyncJudgeReward):
        raise InputError("On several ranks use `JudgeReward`, which can stop them all together if the judge fails.")
    longest_wait = reward.judge.deadline + 2 * reward.judge.timeout
    if reward.judge.url and ddp_timeout <= longest_wait:
        raise InputError(
            f"The ranks would time out while one waits for the judge. Set `ddp_timeout` above {longest_wait:g}."
        )


def _sample_of(dataset: Any) -> list[Row]:
    """Rows from all over the dataset, or the first of a stream."""
    if hasattr(dataset, "select"):
        stride = len(dataset) // _ROWS_CHECKED + 1
        dataset = dataset.select(range(0, len(dataset), stride))
    return list(itertools.islice(dataset, _ROWS_CHECKED))


def _check_judge(reward: BaseJudgeReward, rows: list[Row], completion_tokens: int) -> None:
    judge = connect(reward.judge)
    problems = [_problem_with(row, reward, judge, completion_tokens) for row in rows]
    _report_problems(problems)

    first_good_row = rows[problems.index(None)]
    trial = _trial_judgment(first_good_row, reward, judge)
    if trial.error:
        raise InputError(f"The judge fails on a first row: {trial.error}. Is {judge.engine.model} a chat model?")
    rubrics = _describe_rubrics(reward, rows[0])
    logger.info(
        "Judge: %s, %s. Label mass %.2f. Rubric: %s", judge.engine.model, judge.settings, trial.label_mass, rubrics
    )


def _problem_with(row: Row, reward: BaseJudgeReward, judge: ConnectedJudge, completion_tokens: int) -> str | None:
    """Why some completions for this row could not be judged, if that is so."""
    reader = judge.grader if reward.method == "absolute" else judge.comparer
    for rubric in reward.weighted_rubrics.rubrics:
        task = task_of_row(row, rubric)
        if isinstance(task, Failure):
            return task.message
        room = reader.room_for_answer(task)
        if isinstance(room, Failure):
            return room.message
        if room < completion_tokens:
            return (
                f"the judge's budget of {judge.settings.max_length} tokens has no room for a completion of "
                f"{completion_tokens}, which would get the lowest reward; raise the judge's max_length or lower "
                "max_completion_length"
            )
        if reward.baseline_column:
            baseline = answer_of(row[reward.baseline_column])
            [failures] = judge.unfit_to_compare([(task, [baseline])])
            if failures:
                return f"unusable baseline: {failures[0]}"
    return None


def _report_problems(problems: list[str | None]) -> None:
    """A few rows with a problem are worth a warning. Many stop the run."""
    counts = Counter(problem for problem in problems if problem)
    if not counts:
        return
    [(commonest, _)] = counts.most_common(1)
    message = f"{counts.total()} of the {len(problems)} rows checked can't be judged in full: {commonest}."
    if counts.total() > _MAX_BAD_SHARE * len(problems):
        raise InputError(message)
    logger.warning(message)


def _trial_judgment(row: Row, reward: BaseJudgeReward, judge: ConnectedJudge) -> Grade | Verdict:
    task = task_of_row(row, reward.weighted_rubrics.rubrics[0])
    if reward.method == "absolute":
        return loop.run(judge.grade([(task, "I don't know.")]))[0]
    return loop.run(judge.compare([(task, "I don't know.", "Let me help.")]))[0]


def _describe_rubrics(reward: BaseJudgeReward, row: Row) -> str:
    rubrics = reward.weighted_rubrics.rubrics
    if rubrics == (None,) and any(column in row for column in RUBRIC_COLUMNS):
        return "each row's own"
    return "; ".join(rubric.criteria if rubric else "helpfulness" for rubric in rubrics)
