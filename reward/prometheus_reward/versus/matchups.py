"""Judges two answers to one task, and decides what the result counts for if something failed."""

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
    """Two answers to one task. It is left out of every figure if the task or an answer's engine failed."""

    task: MaybeTask
    a: MaybeAnswer
    b: MaybeAnswer
    category: str | None = None
    prompt: Any = field(default=None, repr=False, compare=False)
    """The prompt as the user gave it, for matchups.jsonl."""


@dataclass(frozen=True)
class JudgedMatchup:
    matchup: Matchup
    grade_a: Grade
    grade_b: Grade
    verdict: Verdict
    in_training: bool = False
    """Whether an answer that the judge can't read loses, so that a trained policy can't gain by confusing the judge.
    Outside training such an answer may well be the better one, and its matchup is left out."""

    @property
    def chance(self) -> float | None:
        """Return the probability that A is better, after failures are counted, or None if the matchup is left out."""
        if self.verdict.blame != "completion" or not self.in_training:
            return self.verdict.p_a
        a_failed, b_failed = self.verdict.failures
        if a_failed and b_failed:
            return 0.5
        return 1.0 if b_failed else 0.0

    @property
    def points(self) -> float | None:
        """Return A's points: 1 for a win, 0.5 for a tie and 0 for a loss.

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
        """Return whether this counts as a win or a loss although `Verdict.winner` calls it a tie."""
        return self.verdict.winner == "tie" and self.points != 0.5

    @property
    def scores(self) -> tuple[float, float] | None:
        """Return both sides' scores, or None if either has none, so that their means are over the same rows."""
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
    """Do the work of `judge_matchups`, for a caller that runs on the background loop."""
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
    """Return the score. An unreadable completion gets the lowest, as in training: dropping it would raise the mean."""
    return LOWEST_GRADE if grade.blame == "completion" else grade.score
