"""Judging by a checklist or by several weighted rubrics: a row is judged in parts, whose results become one."""

import functools
import itertools
import math
import statistics
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.judging import grading
from prometheus_reward.prompts import Layout, question_about
from prometheus_reward.results import CriterionGrade, Grade, Verdict, chance_from_lead, checklist_reward
from prometheus_reward.rows import Checklist, Task, WeightedRubrics, lowest_reward, rubrics_in
from prometheus_reward.runtime import loop

Rows = Sequence[tuple[Any, ...]]
"""Each is a task and its answers."""
type Judging[Result] = Callable[[Rows], Awaitable[list[Result]]]


# No criterion is known more surely than this. Otherwise rounding would decide between two answers that meet the same.
_MIN_VARIANCE = 0.01


async def by_rubric[Result: (Grade, Verdict)](
    rows: Rows, kind: type, judge: Judging[Result], otherwise: Judging[Result]
) -> list[Result]:
    """`judge` gets the rows whose rubric is of that kind, and `otherwise` the rest."""
    is_of_kind = [isinstance(task, Task) and isinstance(task.rubric, kind) for task, *_ in rows]
    if not any(is_of_kind):
        return await otherwise(rows)
    matching = [row for row, matches in zip(rows, is_of_kind, strict=True) if matches]
    others = [row for row, matches in zip(rows, is_of_kind, strict=True) if not matches]
    of_matching, of_others = map(iter, await loop.gather([judge(matching), otherwise(others)]))
    return [next(of_matching if matches else of_others) for matches in is_of_kind]


async def judge_parts[Result: (Grade, Verdict)](
    rows: Rows, parts_of: Callable[[Task], list[Task]], judge: Judging[Result]
) -> list[list[Result]]:
    """For each row, a result for each part of its task. They are judged in one batch, so that they share prefixes."""
    parts = {task: parts_of(task) for task in dict.fromkeys(task for task, *_ in rows)}
    results = iter(await judge([(part, *answers) for task, *answers in rows for part in parts[task]]))
    return [list(itertools.islice(results, len(parts[task]))) for task, *_ in rows]


def deciding_failure[Result: (Grade, Verdict)](results: Sequence[Result]) -> Result | None:
    """One part that failed decides, since a mean of the rest would be another reward.

    What isn't the completion's fault comes first, so that it is never charged to it.
    """
    for blame in ("row", "judge", "completion"):
        for result in results:
            if result.blame == blame:
                return result
    return next((result for result in results if result.rule), None)


def mean_label_mass(results: Sequence[Grade | Verdict]) -> float | None:
    masses = [result.label_mass for result in results if result.label_mass is not None]
    return statistics.fmean(masses) if masses else None


def joined_critiques(of_parts: Iterable[Sequence[str]]) -> list[str]:
    """All parts' first critiques as one text, then their second ones, and so on."""
    return ["\n\n".join(critiques) for critiques in zip(*filter(None, of_parts), strict=True)]


def tasks_of_criteria(task: Task, layout: Layout) -> list[Task]:
    assert isinstance(task.rubric, Checklist)
    return [replace(task, rubric=question_about(criterion, layout).rubric) for criterion in task.rubric.criteria]


async def checklist_grades(rows: Rows, layout: Layout, grade: Judging[Grade]) -> list[Grade]:
    """`grade` asks the judge about one criterion."""
    by_row = await judge_parts(rows, functools.partial(tasks_of_criteria, layout=layout), grade)
    return [
        _checklist_grade(task.rubric, of_criteria, layout) for (task, _), of_criteria in zip(rows, by_row, strict=True)
    ]


async def checklist_verdicts(rows: Rows, grade: Judging[Grade]) -> list[Verdict]:
    """`grade` grades by a whole checklist."""
    graded = await grade([(task, side) for task, *sides in rows for side in sides])
    return list(map(_checklist_verdict, graded[::2], graded[1::2]))


def _checklist_grade(checklist: Checklist, of_criteria: list[Grade], layout: Layout) -> Grade:
    if failure := deciding_failure(of_criteria):
        return Grade.of_reward(checklist.lowest_reward, rule=failure.rule, reads=()) if failure.rule else failure
    criteria, critiques = [], []
    for criterion, grade in zip(checklist.criteria, of_criteria, strict=True):
        assert grade.reward is not None
        met = question_about(criterion, layout).oriented(grade.reward)
        criteria.append(CriterionGrade(criterion.text, criterion.points, criterion.tags, met))
        critiques.append([f"{criterion.text}\n{critique}" for critique in grade.feedback])
    return Grade.of_reward(
        checklist_reward(criteria),
        criteria=criteria,
        feedback=joined_critiques(critiques),
        label_mass=mean_label_mass(of_criteria),
    )


def _checklist_verdict(a: Grade, b: Grade) -> Verdict:
    if failure := deciding_failure([a, b]):
        if failure.blame in ("row", "judge"):
            return Verdict(error=failure.error, blame=failure.blame)
        causes = (side.rule or side.error for side in (a, b))
        return grading.verdict_without_reading(*(Failure(cause, "completion") if cause else None for cause in causes))
    return Verdict(
        p_a=_chance_of_more_points(a.criteria, b.criteria),
        feedback=a.feedback + b.feedback,
        label_mass=mean_label_mass([a, b]),
        appeals_a=a.appeals,
        appeals_b=b.appeals,
        criteria_a=a.criteria,
        criteria_b=b.criteria,
    )


def _chance_of_more_points(of_a: list[CriterionGrade], of_b: list[CriterionGrade]) -> float:
    """For A, if each criterion is met with its probability. By the normal approximation."""
    lead = sum(a.points * (a.met - b.met) for a, b in zip(of_a, of_b, strict=True))
    variance = sum(each.points**2 * each.met * (1 - each.met) for each in of_a)
    variance += sum(each.points**2 * each.met * (1 - each.met) for each in of_b)
    variance += _MIN_VARIANCE * max(each.points**2 for each in of_a)
    return chance_from_lead(math.erf(lead / math.sqrt(2 * variance)) / 2)


def tasks_of_rubrics(task: Task) -> list[Task]:
    return [replace(task, rubric=rubric) for rubric in rubrics_in(task.rubric) if rubric]


async def weighted_grades(rows: Rows, grade: Judging[Grade]) -> list[Grade]:
    by_row = await judge_parts(rows, tasks_of_rubrics, grade)
    return [_weighted_grade(task.rubric, of_rubrics) for (task, _), of_rubrics in zip(rows, by_row, strict=True)]


async def weighted_verdicts(rows: Rows, compare: Judging[Verdict]) -> list[Verdict]:
    by_row = await judge_parts(rows, tasks_of_rubrics, compare)
    return [_weighted_verdict(task.rubric, of_rubrics) for (task, _, _), of_rubrics in zip(rows, by_row, strict=True)]


def _weighted_grade(rubrics: WeightedRubrics, of_rubrics: list[Grade]) -> Grade:
    failure = deciding_failure(of_rubrics)
    if failure and failure.error:
        return failure
    scores: list[Any] = [grade.score for grade in of_rubrics]
    by_name = dict(zip(rubrics.names, scores, strict=True))
    if failure:
        return replace(failure, rubrics=by_name, below_zero=-lowest_reward(rubrics))
    return Grade.of_reward(
        _mean(rubrics, [grade.reward for grade in of_rubrics]),
        rubrics=by_name,
        criteria=[criterion for grade in of_rubrics for criterion in grade.criteria],
        feedback=joined_critiques(grade.feedback for grade in of_rubrics),
        label_mass=mean_label_mass(of_rubrics),
        appeals=_distinct(grade.appeals for grade in of_rubrics),
    )


def _weighted_verdict(rubrics: WeightedRubrics, of_rubrics: list[Verdict]) -> Verdict:
    failure = deciding_failure(of_rubrics)
    if failure and failure.error:
        return failure
    chances: list[Any] = [verdict.p_a for verdict in of_rubrics]
    by_name = dict(zip(rubrics.names, chances, strict=True))
    if failure:
        return replace(failure, rubrics=by_name)
    # A verdict that needed no read of a pair holds in either order.
    first, second = zip(*(verdict.orders or (verdict.p_a,) * 2 for verdict in of_rubrics), strict=True)
    has_orders = any(verdict.orders for verdict in of_rubrics)
    return Verdict(
        p_a=chance_from_lead(_mean(rubrics, [chance - 0.5 for chance in chances])),
        orders=(_mean(rubrics, first), _mean(rubrics, second)) if has_orders else None,
        rubrics=by_name,
        feedback=joined_critiques(verdict.feedback for verdict in of_rubrics),
        label_mass=mean_label_mass(of_rubrics),
        appeals_a=_distinct(verdict.appeals_a for verdict in of_rubrics),
        appeals_b=_distinct(verdict.appeals_b for verdict in of_rubrics),
        criteria_a=[criterion for verdict in of_rubrics for criterion in verdict.criteria_a],
        criteria_b=[criterion for verdict in of_rubrics for criterion in verdict.criteria_b],
    )


def _mean(rubrics: WeightedRubrics, values: Sequence[Any]) -> float:
    return sum(weight * value for weight, value in zip(rubrics.weights, values, strict=True))


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*lists)))
