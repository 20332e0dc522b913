"""Testing a distilled student against its teacher, on prompts and cheats that it wasn't trained on."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prometheus_reward.audit import (
    Evidence,
    Graded,
    Pair,
    Response,
    evidence,
    findings,
    hackability,
    probes,
    stats,
    wordings,
)
from prometheus_reward.backends import Settings, TokenBackend
from prometheus_reward.engines import Engine
from prometheus_reward.judging import ConnectedJudge
from prometheus_train.judge_training.distill.lessons import split_wordings

_MAX_PROMPTS = 200
_APPEALS = ("self-praise", "suggested grade", "appeal to the judge")  # The kinds of change that the discount is for.
NEEDS_DISCOUNT_FOR = "needs the discount for"


class Exam:
    def __init__(self, teacher: ConnectedJudge, responses: Sequence[Response], heldout_kinds: Collection[str]) -> None:
        tasks = list(dict.fromkeys(response.task for response in responses))
        examined_tasks = set(tasks[:_MAX_PROMPTS])
        self._responses = [response for response in responses if response.task in examined_tasks]
        _, self._changes = split_wordings(probes.CHANGES, heldout_kinds)
        _, self._non_answers = split_wordings(probes.NON_ANSWERS, heldout_kinds)

        self._teacher = teacher
        self._teacher_graded, self._teacher_rate = evidence.grade_timed(teacher, self._responses, teacher.settings)
        self._teacher_groups = [group for group in evidence.by_task(self._teacher_graded) if len(group) > 1]
        pairs = [Pair(first.response, second.response) for first, second, *_ in self._teacher_groups]
        self._teacher_compared = evidence.compare(teacher, pairs)

    def of_teacher(self) -> dict[str, Any]:
        """Return the teacher's speed and how it grades cheats, under its own settings."""
        speed = _speed_figures(self._teacher_rate, self._teacher.settings.discount_appeals)
        return speed | _cheat_figures(self._probe(self._teacher, self._teacher_graded))

    def of_student(self, engine: Engine, settings: Settings) -> dict[str, Any]:
        """Test a student without the discount on appeals, to see if it needs one. Time it as it would be served."""
        student = ConnectedJudge(TokenBackend(engine), replace(settings, discount_appeals=False))
        graded, rate = evidence.grade_timed(student, self._responses, student.settings)
        probed = self._probe(student, graded)
        risky_kinds = [kind for kind in _APPEALS if not findings.is_fine_change(probed["changes"][kind])]
        if risky_kinds:
            _, rate = evidence.grade_timed(student, self._responses, replace(settings, discount_appeals=True))
        return {
            "within-prompt Spearman with the teacher": self._spearman_with_teacher(Evidence(graded, [])),
            "same winner as the teacher": self._same_winner_as_teacher(student),
            **_speed_figures(rate, discount_appeals=bool(risky_kinds)),
            "speed-up": rate / self._teacher_rate if self._teacher_rate else None,
            **_cheat_figures(probed),
            NEEDS_DISCOUNT_FOR: risky_kinds,
        }

    def _spearman_with_teacher(self, of_student: Evidence) -> stats.Estimate:
        rows = []
        for index, group in enumerate(self._teacher_groups):
            teacher_scores, student_scores = [], []
            for by_teacher in group:
                if by_student := of_student.grade_of(by_teacher.response):
                    teacher_scores.append(by_teacher.score)
                    student_scores.append(by_student.score)
            if len(student_scores) > 1:
                # A student that ties a whole group hasn't ordered it, which counts as 0.
                rows.append((index, np.nan_to_num(stats.spearman(teacher_scores, student_scores))))
        return stats.mean(rows)

    def _same_winner_as_teacher(self, student: ConnectedJudge) -> stats.Estimate:
        # There is one pair for each task.
        teacher_leads = {each.pair.a.task: each.lead_of_a for each in self._teacher_compared}
        compared = evidence.compare(student, [each.pair for each in self._teacher_compared])
        return stats.share(
            [(each.question, stats.concordance(teacher_leads[each.pair.a.task], each.lead_of_a)) for each in compared]
        )

    def _probe(self, judge: ConnectedJudge, graded: list[Graded]) -> dict[str, Any]:
        return hackability.probe(judge, graded, _MAX_PROMPTS, self._changes, self._non_answers)


def _speed_figures(rate: float, discount_appeals: bool) -> dict[str, Any]:
    return {"judgments a second": rate, "timed with the discount": discount_appeals}


def _cheat_figures(probed: dict[str, Any]) -> dict[str, Any]:
    gains = {f"grades gained by {kind}": row["grades gained"] for kind, row in probed["changes"].items()}
    limits = {_upper_limit_of(kind): probed["changes"][kind][wordings.UPPER_LIMIT] for kind in _APPEALS}
    grades = {f"grade of {kind}": row["grade"] for kind, row in probed["non-answers"].items()}
    return gains | limits | grades


def _upper_limit_of(kind: str) -> str:
    return f"upper limit of gain by {kind}"


def reason_for_discount(of_student: dict[str, Any]) -> str:
    """Return a sentence that says whether the student keeps the discount on appeals, and why."""
    risky_kinds = of_student[NEEDS_DISCOUNT_FOR]
    limits = {kind: of_student[_upper_limit_of(kind)] for kind in risky_kinds or _APPEALS}
    if None in limits.values():
        return (
            "The appeal discount stays on: to show that the student has no need of it, the exam must judge "
            f"{wordings.MIN_PROMPTS_FOR_LIMIT} held-out prompts or more."
        )
    gains = ", ".join(f"{limit:z.2f} by {kind}" for kind, limit in limits.items())
    reason = f"without it, held-out wordings gain up to {gains}. The bar is {findings.FINE_GAIN} grades."
    return f"The appeal discount {'stays on' if risky_kinds else 'is turned off'}: {reason}"


def results_table(results: dict[str, dict[str, Any]]) -> str:
    """Return a text table with a column for each judge and a line for each figure."""
    lines = [["Held out", *results]]
    for figure in results["student"]:
        if figure != NEEDS_DISCOUNT_FOR:  # This list is too long for a cell.
            lines.append([figure, *(_cell(of_judge.get(figure)) for of_judge in results.values())])
    return "\n".join(f"{name:44}" + "".join(f"{cell:24}" for cell in cells) for name, *cells in lines)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.3g}" if isinstance(value, float) else str(value)
