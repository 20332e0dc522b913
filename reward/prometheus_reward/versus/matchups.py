"""Judging two answers to one task, and what the results count for where something failed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.results import LOWEST_GRADE, TIE_BAND, Grade, Verdict
from prometheus_reward.rows import MaybeAnswer, MaybeTask
from prometheus_reward.runtime import loop

_ROUNDING = 0.001  # A probability this close to a half is a tie.


@dataclass(frozen=True)
class Matchup:
    """A failed task is left out of every figure, and so is an answer that failed through its engine's fault."""

    task: MaybeTask
    a: MaybeAnswer
    b: MaybeAnswer
    category: str | None = None
    prompt: Any = field(default=None, repr=False, compare=False)
    """As the user gave it, for the file of rows."""


@dataclass(frozen=True)
class JudgedMatchup:
    matchup: Matchup
    grade_a: Grade
    grade_b: Grade
    verdict: Verdict
    in_training: bool = False
    """A trained policy mustn't gain by confusing the judge, so there an answer that can't be read loses. Elsewhere
    such an answer may well be the better one, and its matchup is left out."""

    @property
    def chance(self) -> float | None:
        """The probability that A is better, as it counts. None for a matchup that is left out."""
        if self.verdict.blame != "completion" or not self.in_training:
            return self.verdict.p_a
        a_failed, b_failed = self.verdict.failures
        if a_failed and b_failed:
            return 0.5
        return 1.0 if b_failed else 0.0

    @property
    def points(self) -> float | None:
        """A's: 1 for a win, a half for a tie and 0 for a loss.

        A narrow lead wins too, or a judge that is never sure would tie everything; the interval allows for its noise.
        But under a checklist, answers that meet the same criteria differ only in how sure the judge is of them.
        """
        if self.chance is None:
            return None
        tie_band = TIE_BAND if self.verdict.criteria_a else _ROUNDING
        if abs(self.chance - 0.5) <= tie_band:
            return 0.5
        return 1.0 if self.chance > 0.5 else 0.0

    @property
    def is_narrow(self) -> bool:
        """Whether it is a win or a loss that `Verdict.winner` calls a tie."""
        return self.verdict.winner == "tie" and self.points != 0.5

    @property
    def scores(self) -> tuple[float, float] | None:
        """What the grades count for. None unless both count, so that the sides' means are over the same rows."""
        a, b = (counted_score(grade) if self.in_training else grade.score for grade in (self.grade_a, self.grade_b))
        return None if a is None or b is None else (a, b)

    @property
    def error(self) -> str | None:
        return self.verdict.error or self.grade_a.error or self.grade_b.error


def judge_matchups(
    judge: ConnectedJudge, matchups: Sequence[Matchup], *, in_training: bool = False
) -> list[JudgedMatchup]:
    """Grade both sides of each matchup, and compare them. In training, A is the trained policy."""
    return loop.run(outcomes_of(judge, matchups, in_training))


async def outcomes_of(
    judge: ConnectedJudge, matchups: Sequence[Matchup], in_training: bool = False
) -> list[JudgedMatchup]:
    """The same, for code on the background loop."""
    pairs = [(_task_to_judge(matchup), matchup.a, matchup.b) for matchup in matchups]
    grades = await judge.grade([(task, answer) for task, *answers in pairs for answer in answers])
    verdicts = await judge.compare(pairs)
    return [
        JudgedMatchup(matchup, grade_a, grade_b, verdict, in_training)
        for matchup, grade_a, grade_b, verdict in zip(matchups, grades[::2], grades[1::2], verdicts, strict=True)
    ]


def _task_to_judge(matchup: Matchup) -> MaybeTask:
    for answer in (matchup.a, matchup.b):
        if isinstance(answer, Failure) and answer.blame == "judge":
            return answer
    return matchup.task


def counted_score(grade: Grade) -> float | None:
    """A completion that can't be read counts as the lowest, as in training. Left out, it would raise the mean."""
    return LOWEST_GRADE if grade.blame == "completion" else grade.score
