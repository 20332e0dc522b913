"""Judging by several weighted rubrics or by a checklist: a row is judged in parts, and their results are joined."""

import functools
import itertools
import math
import statistics
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.backends import Reader
from prometheus_reward.errors import Failure
from prometheus_reward.judging import grading
from prometheus_reward.prompts import Layout, question_about
from prometheus_reward.results import CriterionGrade, Grade, Verdict, chance_from_lead, checklist_reward
from prometheus_reward.rows import Checklist, Task, WeightedRubrics, lowest_reward, rubrics_in
from prometheus_reward.runtime import loop

Rows = Sequence[tuple[Any, ...]]
"""Rows to judge. Each is a task, followed by one answer to grade or by two to compare."""
type Judging[Result] = Callable[[Rows], Awaitable[list[Result]]]
"""An async function that returns a grade or a verdict for each row."""

# Some doubt always remains about a checklist. Otherwise rounding would decide between answers with the same points.
_MIN_VARIANCE = 0.01


async def route[Result: (Grade, Verdict)](
    rows: Rows, kind: type, judge: Judging[Result], otherwise: Judging[Result]
) -> list[Result]:
    """Send the rows whose rubric is of that kind to `judge`, and the rest to `otherwise`. The order is kept."""
    is_of_kind = [isinstance(task, Task) and isinstance(task.rubric, kind) for task, *_ in rows]
    if not any(is_of_kind):
        return await otherwise(rows)
    matching = [row for row, matches in zip(rows, is_of_kind, strict=True) if matches]
    others = [row for row, matches in zip(rows, is_of_kind, strict=True) if not matches]
    of_matching, of_others = map(iter, await loop.gather([judge(matching), otherwise(others)]))
    return [next(of_matching if matches else of_others) for matches in is_of_kind]


# Weighted rubrics


async def by_each_rubric[Result: (Grade, Verdict)](
    rows: Rows, judge: Judging[Result], join: Callable[[WeightedRubrics, list[Result]], Result]
) -> list[Result]:
    """Judge a row with weighted rubrics under each of them, and `join` the results. Other rows are judged whole."""

    async def in_parts(weighted: Rows) -> list[Result]:
        by_row = await _judge_parts(weighted, tasks_of_rubrics, judge)
        return [join(task.rubric, results) for (task, *_), results in zip(weighted, by_row, strict=True)]

    return await route(rows, WeightedRubrics, in_parts, otherwise=judge)


def tasks_of_rubrics(task: Task) -> list[Task]:
    """Return a copy of the task for each of its rubrics."""
    return [replace(task, rubric=rubric) for rubric in rubrics_in(task.rubric) if rubric]


def weighted_grade(rubrics: WeightedRubrics, grades: list[Grade]) -> Grade:
    failure = _deciding_failure(grades)
    if failure and failure.error:
        return failure
    scores: list[Any] = [grade.score for grade in grades]
    by_name = dict(zip(rubrics.names, scores, strict=True))
    if failure:
        return replace(failure, rubrics=by_name, below_zero=-lowest_reward(rubrics))
    return Grade.of_reward(
        _weighted_mean(rubrics, [grade.reward for grade in grades]),
        rubrics=by_name,
        criteria=[criterion for grade in grades for criterion in grade.criteria],
        feedback=_joined_critiques(grade.feedback for grade in grades),
        label_mass=_mean_label_mass(grades),
        appeals=_union(grade.appeals for grade in grades),
    )


def weighted_verdict(rubrics: WeightedRubrics, verdicts: list[Verdict]) -> Verdict:
    failure = _deciding_failure(verdicts)
    if failure and failure.error:
        return failure
    chances: list[Any] = [verdict.p_a for verdict in verdicts]
    by_name = dict(zip(rubrics.names, chances, strict=True))
    if failure:
        return replace(failure, rubrics=by_name)
    # A verdict for which the judge never saw the two answers side by side holds in either order.
    first, second = zip(*(verdict.orders or (verdict.p_a,) * 2 for verdict in verdicts), strict=True)
    has_orders = any(verdict.orders for verdict in verdicts)
    return Verdict(
        p_a=chance_from_lead(_weighted_mean(rubrics, [chance - 0.5 for chance in chances])),
        orders=(_weighted_mean(rubrics, first), _weighted_mean(rubrics, second)) if has_orders else None,
        rubrics=by_name,
        feedback=_joined_critiques(verdict.feedback for verdict in verdicts),
        label_mass=_mean_label_mass(verdicts),
        appeals_a=_union(verdict.appeals_a for verdict in verdicts),
        appeals_b=_union(verdict.appeals_b for verdict in verdicts),
        criteria_a=[criterion for verdict in verdicts for criterion in verdict.criteria_a],
        criteria_b=[criterion for verdict in verdicts for criterion in verdict.criteria_b],
    )


def _weighted_mean(rubrics: WeightedRubrics, values: Sequence[Any]) -> float:
    return sum(weight * value for weight, value in zip(rubrics.weights, values, strict=True))


def _union(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*lists)))


# Checklists


async def checklist_grades(rows: Rows, layout: Layout, reader: Reader) -> list[Grade]:
    """Ask the reader about each criterion of each row's checklist, and return the grades that the points add up to."""
    questions_of = functools.partial(tasks_of_criteria, layout=layout)
    by_row = await _judge_parts(rows, questions_of, functools.partial(grading.grades, reader))
    return [_checklist_grade(task.rubric, grades, layout) for (task, _), grades in zip(rows, by_row, strict=True)]


async def checklist_verdicts(rows: Rows, grade: Judging[Grade]) -> list[Verdict]:
    """Compare each row's two answers by their points. `grade` grades an answer against a whole checklist."""
    graded = await grade([(task, side) for task, *sides in rows for side in sides])
    return list(map(_checklist_verdict, graded[::2], graded[1::2]))


def tasks_of_criteria(task: Task, layout: Layout) -> list[Task]:
    """Return a copy of the task for each criterion of its checklist, with a rubric that asks about that criterion."""
    assert isinstance(task.rubric, Checklist)
    return [replace(task, rubric=question_about(criterion, layout).rubric) for criterion in task.rubric.criteria]


def _checklist_grade(checklist: Checklist, grades: list[Grade], layout: Layout) -> Grade:
    if failure := _deciding_failure(grades):
        return Grade.of_reward(checklist.lowest_reward, rule=failure.rule, reads=()) if failure.rule else failure
    criteria, critiques = [], []
    for criterion, grade in zip(checklist.criteria, grades, strict=True):
        assert grade.reward is not None
        met = question_about(criterion, layout).oriented(grade.reward)
        criteria.append(CriterionGrade(criterion.text, criterion.points, criterion.tags, met))
        critiques.append([f"{criterion.text}\n{critique}" for critique in grade.feedback])
    return Grade.of_reward(
        checklist_reward(criteria),
        criteria=criteria,
        feedback=_joined_critiques(critiques),
        label_mass=_mean_label_mass(grades),
    )


def _checklist_verdict(a: Grade, b: Grade) -> Verdict:
    if failure := _deciding_failure([a, b]):
        if failure.blame in ("row", "judge"):
            return Verdict(error=failure.error, blame=failure.blame)
        causes = (side.rule or side.error for side in (a, b))
        return grading.verdict_without_reading(*(Failure(cause, "completion") if cause else None for cause in causes))
    return Verdict(
        p_a=_chance_of_more_points(a.criteria, b.criteria),
        feedback=a.feedback + b.feedback,
        label_mass=_mean_label_mass([a, b]),
        appeals_a=a.appeals,
        appeals_b=b.appeals,
        criteria_a=a.criteria,
        criteria_b=b.criteria,
    )


def _chance_of_more_points(of_a: list[CriterionGrade], of_b: list[CriterionGrade]) -> float:
    """Return A's chance of more points than B if each `met` is a coin's bias, by the normal approximation."""
    lead = sum(a.points * (a.met - b.met) for a, b in zip(of_a, of_b, strict=True))
    variance = sum(each.points**2 * each.met * (1 - each.met) for each in of_a)
    variance += sum(each.points**2 * each.met * (1 - each.met) for each in of_b)
    variance += _MIN_VARIANCE * max(each.points**2 for each in of_a)
    return chance_from_lead(math.erf(lead / math.sqrt(2 * variance)) / 2)


# What both kinds share


async def _judge_parts[Result: (Grade, Verdict)](
    rows: Rows, parts_of: Callable[[Task], list[Task]], judge: Judging[Result]
) -> list[list[Result]]:
    """Return each row's results for the parts of its task. All go in one batch, so that they share prefixes."""
    parts = {task: parts_of(task) for task in dict.fromkeys(task for task, *_ in rows)}
    results = iter(await judge([(part, *answers) for task, *answers in rows for part in parts[task]]))
    return [list(itertools.islice(results, len(parts[task]))) for task, *_ in rows]


def _deciding_failure[Result: (Grade, Verdict)](results: Sequence[Result]) -> Result | None:
    """Return the failed part that stands for the whole row, if any. A mean of the rest would be a different reward.

    A failure that isn't the completion's fault comes first, so that the completion never pays for it.
    """
    for blame in ("row", "judge", "completion"):
        for result in results:
            if result.blame == blame:
                return result
    return next((result for result in results if result.rule), None)


def _mean_label_mass(results: Sequence[Grade | Verdict]) -> float | None:
    masses = [result.label_mass for result in results if result.label_mass is not None]
    return statistics.fmean(masses) if masses else None


def _joined_critiques(by_part: Iterable[Sequence[str]]) -> list[str]:
    """Join the first critiques of all parts into one text, the second ones into another, and so on."""
    return ["\n\n".join(critiques) for critiques in zip(*filter(None, by_part), strict=True)]
