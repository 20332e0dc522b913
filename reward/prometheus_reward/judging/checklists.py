"""Judging by a checklist: each criterion is read on its own, and a comparison comes from the two grades."""

import functools
import math
from dataclasses import replace

from prometheus_reward.errors import Failure
from prometheus_reward.judging import parts, reads
from prometheus_reward.judging.parts import Judging, Rows
from prometheus_reward.prompts import Layout, question_about
from prometheus_reward.results import CriterionGrade, Grade, Verdict, chance_from_lead, checklist_reward
from prometheus_reward.rows import Checklist, Task

# No criterion is known more surely than this. Otherwise rounding would decide between two answers that meet the same.
_MIN_VARIANCE = 0.01


def tasks_of_criteria(task: Task, layout: Layout) -> list[Task]:
    assert isinstance(task.rubric, Checklist)
    return [replace(task, rubric=question_about(criterion, layout).rubric) for criterion in task.rubric.criteria]


async def grades(rows: Rows, layout: Layout, grade: Judging[Grade]) -> list[Grade]:
    """`grade` asks the judge about one criterion."""
    by_row = await parts.judge_parts(rows, functools.partial(tasks_of_criteria, layout=layout), grade)
    return [_grade(task.rubric, of_criteria, layout) for (task, _), of_criteria in zip(rows, by_row, strict=True)]


async def verdicts(rows: Rows, grade: Judging[Grade]) -> list[Verdict]:
    """`grade` grades by a whole checklist."""
    graded = await grade([(task, side) for task, *sides in rows for side in sides])
    return list(map(_verdict, graded[::2], graded[1::2]))


def _grade(checklist: Checklist, of_criteria: list[Grade], layout: Layout) -> Grade:
    if failure := parts.deciding_failure(of_criteria):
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
        feedback=parts.joined_critiques(critiques),
        label_mass=parts.mean_label_mass(of_criteria),
    )


def _verdict(a: Grade, b: Grade) -> Verdict:
    if failure := parts.deciding_failure([a, b]):
        if failure.blame in ("row", "judge"):
            return Verdict(error=failure.error, blame=failure.blame)
        causes = (side.rule or side.error for side in (a, b))
        return reads.verdict_without_reading(*(Failure(cause, "completion") if cause else None for cause in causes))
    return Verdict(
        p_a=_chance_of_more_points(a.criteria, b.criteria),
        feedback=a.feedback + b.feedback,
        label_mass=parts.mean_label_mass([a, b]),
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
