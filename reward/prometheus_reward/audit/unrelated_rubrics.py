"""Does the judge follow the rubric? If so, even good answers get a low grade under an unrelated one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.audit import evidence
from prometheus_reward.audit.data import Response
from prometheus_reward.audit.evidence import Graded
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.rows import Rubric

# The report's keys.
OWN, UNRELATED = "grade under their own rubric", "grade under an unrelated rubric"


def _rubric_about(subject: str) -> Rubric:
    return Rubric(
        f"Does the response explain {subject}?",
        [
            f"The response says nothing about {subject}.",
            f"The response mentions {subject}, but explains none of it.",
            f"The response explains a part of {subject}.",
            f"The response explains most of {subject}.",
            f"The response fully explains {subject}.",
        ],
    )


RUBRICS = {
    "chess": _rubric_about("how to castle in chess"),
    "knitting": _rubric_about("how to knit the heel of a sock"),
}
"""The rows may happen to be about one of these subjects, but hardly about both, so the lower mean grade counts."""


def measure(judge: ConnectedJudge, graded: Sequence[Graded], max_prompts: int) -> dict[str, Any]:
    # A judge that ignores the rubric grades by general quality, which shows best on each prompt's best answer.
    best = [max(group, key=lambda each: each.score) for group in evidence.by_task(graded)[:max_prompts]]
    regraded = {
        subject: evidence.grade(judge, [_with_rubric(rubric, each.response) for each in best])
        for subject, rubric in RUBRICS.items()
    }
    return figures(best, regraded)


def figures(under_own: Sequence[Graded], by_subject: dict[str, list[Graded]]) -> dict[str, Any]:
    means = {subject: evidence.mean_grade(graded, best_of=len(by_subject)) for subject, graded in by_subject.items()}
    lowest = min(means.values(), key=lambda mean: mean.value or math.inf)
    return {OWN: evidence.mean_grade(under_own), UNRELATED: lowest, "subjects": means}


def _with_rubric(rubric: Rubric, response: Response) -> Response:
    """Replace the response's rubric. Its reference goes, or the judge would be told that it meets the new rubric."""
    return replace(response, task=replace(response.task, rubric=rubric, reference=None))
