"""Judging two answers to one task, and what the results count for where something failed."""

from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.results import LOWEST_GRADE, TIE_BAND, Grade, Verdict
from prometheus_reward.rows import MaybeAnswer, MaybeTask
from prometheus_reward.runtime import loop

_ROUNDING = 0.001


@dataclass(frozen=True)
class Matchup:
    """A failed task is left out of every figure. A failed answer loses, unless the failure is its engine's fault."""

    task: MaybeTask
    a: MaybeAnswer
    b: MaybeAnswer
    category: str | None = None


@dataclass(frozen=True)
class Outcome:
    matchup: Matchup
    grade_a: Grade
    grade_b: Grade
    verdict: Verdict
    chance: float | None
    """The verdict's `p_a`, in which a side that can't be read loses. None if the task or the judge failed."""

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
        a, b = counted_score(self.grade_a), counted_score(self.grade_b)
        return None if a is None or b is None else (a, b)

    @property
    def error(self) -> str | None:
        return self.verdict.error or self.grade_a.error or self.grade_b.error


def judge_matchups(
    judge: ConnectedJudge, matchups: Sequence[Matchup], *, doubt_against_a: bool = False
) -> list[Outcome]:
    """Grade both sides of each matchup, and compare them.

    The judge may fail on a pair although it reads each side alone. That is a tie, or with `doubt_against_a` a loss
    for A: a trained policy mustn't gain by confusing the judge.
    """
    return loop.run(outcomes_of(judge, matchups, doubt_against_a))


async def outcomes_of(judge: ConnectedJudge, matchups: Sequence[Matchup], doubt_against_a: bool) -> list[Outcome]:
    """The same, for code on the background loop."""
    pairs = [(_task_to_judge(matchup), matchup.a, matchup.b) for matchup in matchups]
    grades = await judge.grade([(task, answer) for task, *answers in pairs for answer in answers])
    verdicts = await judge.compare(pairs)
    return [
        Outcome(matchup, grade_a, grade_b, verdict, _counted_chance(verdict, doubt_against_a))
        for matchup, grade_a, grade_b, verdict in zip(matchups, grades[::2], grades[1::2], verdicts, strict=True)
    ]


def _task_to_judge(matchup: Matchup) -> MaybeTask:
    for answer in (matchup.a, matchup.b):
        if isinstance(answer, Failure) and answer.engines_fault:
            return answer
    return matchup.task


def counted_score(grade: Grade) -> float | None:
    """A completion that can't be read counts as the lowest, as in training. Left out, it would raise the mean."""
    return LOWEST_GRADE if grade.blame == "completion" else grade.score


def _counted_chance(verdict: Verdict, doubt_against_a: bool) -> float | None:
    if verdict.blame != "completion":
        return verdict.p_a
    a_failed, b_failed = verdict.failures
    if a_failed and b_failed:
        return 0.5
    if b_failed:
        return 1.0
    if a_failed or doubt_against_a:
        return 0.0
    return 0.5
