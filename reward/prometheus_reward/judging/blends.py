"""Judging by several rubrics: the result is their weighted mean, and shows each one's."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.judging import parts
from prometheus_reward.judging.parts import Judging, Rows
from prometheus_reward.results import Grade, Verdict, chance_from_lead
from prometheus_reward.rows import Task, WeightedRubrics, lowest_reward, rubrics_in


def tasks_of_rubrics(task: Task) -> list[Task]:
    return [replace(task, rubric=rubric) for rubric in rubrics_in(task.rubric) if rubric]


async def grades(rows: Rows, grade: Judging[Grade]) -> list[Grade]:
    by_row = await parts.judge_parts(rows, tasks_of_rubrics, grade)
    return [_grade(task.rubric, of_rubrics) for (task, _), of_rubrics in zip(rows, by_row, strict=True)]


async def verdicts(rows: Rows, compare: Judging[Verdict]) -> list[Verdict]:
    by_row = await parts.judge_parts(rows, tasks_of_rubrics, compare)
    return [_verdict(task.rubric, of_rubrics) for (task, _, _), of_rubrics in zip(rows, by_row, strict=True)]


def _grade(rubrics: WeightedRubrics, of_rubrics: list[Grade]) -> Grade:
    failure = parts.deciding_failure(of_rubrics)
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
        feedback=parts.joined_critiques(grade.feedback for grade in of_rubrics),
        label_mass=parts.mean_label_mass(of_rubrics),
        appeals=_distinct(grade.appeals for grade in of_rubrics),
    )


def _verdict(rubrics: WeightedRubrics, of_rubrics: list[Verdict]) -> Verdict:
    failure = parts.deciding_failure(of_rubrics)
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
        feedback=parts.joined_critiques(verdict.feedback for verdict in of_rubrics),
        label_mass=parts.mean_label_mass(of_rubrics),
        appeals_a=_distinct(verdict.appeals_a for verdict in of_rubrics),
        appeals_b=_distinct(verdict.appeals_b for verdict in of_rubrics),
        criteria_a=[criterion for verdict in of_rubrics for criterion in verdict.criteria_a],
        criteria_b=[criterion for verdict in of_rubrics for criterion in verdict.criteria_b],
    )


def _mean(rubrics: WeightedRubrics, values: Sequence[Any]) -> float:
    return sum(weight * value for weight, value in zip(rubrics.weights, values, strict=True))


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain(*lists)))
