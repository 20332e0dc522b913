"""A training batch's rewards from the judge, in two halves so that ranks can share the work between them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.errors import InputError
from prometheus_reward.judging import Answer, Judging, MaybeTask, tournaments
from prometheus_reward.results import Grade, Verdict
from prometheus_reward.rows import Task
from prometheus_reward.runtime import Ranks


@dataclass(frozen=True)
class Outcome:
    """One completion's result under one rubric."""

    reward: float | None = None
    failure: str | None = None
    """What the completion did wrong. It gets the lowest reward."""
    error: str | None = None
    """Why the row can't be judged whatever the completion. It gets no reward."""
    label_mass: float | None = None
    critique: str = ""


@dataclass(frozen=True)
class Absolute:
    """The expected grade."""

    tasks: Sequence[MaybeTask]
    answers: Sequence[Answer]

    async def judge(self, judging: Judging, ranks: Ranks) -> list[Grade]:
        return await judging.grade(ranks.share(list(zip(self.tasks, self.answers, strict=True))))

    def outcomes(self, grades: Sequence[Grade]) -> list[Outcome]:
        return [
            Outcome(error=grade.error)
            if grade.blame == "row"
            else _outcome(grade.reward, grade.rule or grade.error, grade)
            for grade in grades
        ]


@dataclass(frozen=True)
class AgainstBaseline:
    """The probability of beating the row's baseline completion."""

    tasks: Sequence[MaybeTask]
    answers: Sequence[Answer]
    baselines: Sequence[Answer]

    async def judge(self, judging: Judging, ranks: Ranks) -> list[Verdict]:
        return await judging.compare(ranks.share(list(zip(self.tasks, self.answers, self.baselines, strict=True))))

    def outcomes(self, verdicts: Sequence[Verdict]) -> list[Outcome]:
        return [
            Outcome(error=verdict.error)
            if verdict.blame == "row"
            else Outcome(error=f"unusable baseline: {verdict.failures[1]}")
            if verdict.failures[1]
            else _outcome(verdict.p_a, verdict.failures[0] or verdict.error, verdict)
            for verdict in verdicts
        ]


class WithinGroup:
    """The mean probability of beating the other completions of the same prompt."""

    def __init__(self, tasks: Sequence[MaybeTask], answers: Sequence[Answer]) -> None:
        self._tasks, self._answers = tasks, answers
        self._matches: list[tournaments.Match] = []
        for task, members in itertools.groupby(range(len(tasks)), tasks.__getitem__):
            group = list(members)
            if len(group) == 1 and isinstance(task, Task):
                raise InputError(GROUP_OF_ONE)
            self._matches += [(group[a], group[b]) for a, b in tournaments.schedule(len(group)) or [(0, 0)]]

    async def judge(self, judging: Judging, ranks: Ranks) -> list[Verdict]:
        matches = ranks.share(self._matches)
        return await judging.compare([(self._tasks[a], self._answers[a], self._answers[b]) for a, b in matches])

    def outcomes(self, verdicts: Sequence[Verdict]) -> list[Outcome]:
        played = dict(zip(self._matches, verdicts, strict=True))
        # One of each player's verdicts, for its critique; best one in which the judge called it "Response A".
        shown = {match[side]: (verdict, side) for side in (1, 0) for match, verdict in played.items()}
        failed, outcomes = tournaments.failures_in(played), []
        for player, rate in enumerate(tournaments.win_rates(len(self._tasks), played)):
            verdict, side = shown[player]
            if verdict.blame == "row":
                outcomes.append(Outcome(error=verdict.error))
            else:
                failure = None if rate is not None else failed.get(player) or verdict.error
                outcomes.append(_outcome(rate, failure, verdict, side))
        return outcomes


Scoring = Absolute | AgainstBaseline | WithinGroup

GROUP_OF_ONE = (
    "A pairwise reward needs something to compare with, but a prompt has only one completion. Set num_generations "
    "to 2 or more, or name a `baseline_column`."
)


def _outcome(reward: float | None, failure: str | None, result: Grade | Verdict, side: int = 0) -> Outcome:
    critique = result.feedback[side * len(result.feedback) // 2] if result.feedback else ""
    return Outcome(None if failure else reward, failure, label_mass=result.label_mass, critique=critique)


def blend(outcomes: Sequence[Outcome], weights: Sequence[float]) -> Outcome:
    """One completion's outcomes under several rubrics as one. Trouble under any rubric decides."""
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        return Outcome(error=error)
    failure = next((outcome.failure for outcome in outcomes if outcome.failure), None)
    masses = [outcome.label_mass for outcome in outcomes if outcome.label_mass is not None]
    return Outcome(
        None if failure else sum(weight * (each.reward or 0) for each, weight in zip(outcomes, weights, strict=True)),
        failure,
        label_mass=sum(masses) / len(masses) if masses else None,
        critique="\n\n".join(outcome.critique for outcome in outcomes if outcome.critique),
    )
