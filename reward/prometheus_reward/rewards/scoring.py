"""The three ways to turn a training batch into rewards.

Each has two steps, so that ranks can share the work: `judge` does this rank's part, and `outcomes` takes the parts of
all ranks, joined in rank order.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from prometheus_reward.errors import InputError
from prometheus_reward.judging import ConnectedJudge, Tournament
from prometheus_reward.results import CriterionGrade, Grade, Verdict, reward_of
from prometheus_reward.rows import Group, MaybeAnswer, MaybeTask, Task
from prometheus_reward.runtime import Ranks

GROUP_OF_ONE = (
    "A pairwise reward needs something to compare with, but a prompt has only one completion. Set num_generations "
    "to 2 or more, or name a `baseline_column`."
)


@dataclass(frozen=True)
class Outcome:
    """One completion's result. Exactly one of `reward`, `failure` and `error` is set."""

    reward: float | None = None
    failure: str | None = None
    """What the completion did wrong. It gets the lowest reward."""
    error: str | None = None
    """Why the row can't be judged, through no fault of the completion. It gets no reward."""
    label_mass: float | None = None
    critique: str = ""
    is_judges_error: bool = False
    """Such an error may strike one completion of a group and spare the others."""
    appeals: tuple[str, ...] = ()
    rubrics: Mapping[str, float] = field(default_factory=dict)
    """The reward under each of several."""
    criteria: Sequence[CriterionGrade] = ()


@dataclass(frozen=True)
class Absolute:
    """The expected grade."""

    tasks: Sequence[MaybeTask]
    answers: Sequence[MaybeAnswer]

    async def judge(self, judge: ConnectedJudge, ranks: Ranks) -> list[Grade]:
        return await judge.grade(ranks.share(list(zip(self.tasks, self.answers, strict=True))))

    def outcomes(self, grades: Sequence[Grade]) -> list[Outcome]:
        return [_outcome(grade, grade.reward, failure=grade.rule or grade.error) for grade in grades]


@dataclass(frozen=True)
class AgainstBaseline:
    """The probability of beating the row's baseline completion."""

    tasks: Sequence[MaybeTask]
    answers: Sequence[MaybeAnswer]
    baselines: Sequence[MaybeAnswer]

    async def judge(self, judge: ConnectedJudge, ranks: Ranks) -> list[Verdict]:
        return await judge.compare(ranks.share(list(zip(self.tasks, self.answers, self.baselines, strict=True))))

    def outcomes(self, verdicts: Sequence[Verdict]) -> list[Outcome]:
        outcomes = []
        for verdict in verdicts:
            own_failure, baseline_failure = verdict.failures
            if baseline_failure:
                outcomes.append(Outcome(error=f"unusable baseline: {baseline_failure}"))
            else:
                outcomes.append(_outcome(verdict, verdict.p_a, failure=own_failure or verdict.error))
        return outcomes


class WithinGroup:
    """The mean probability of beating the other completions of the same prompt, which stand next to each other."""

    def __init__(self, tasks: Sequence[MaybeTask], answers: Sequence[MaybeAnswer]) -> None:
        self._groups: list[Group] = []
        for task, rows in itertools.groupby(zip(tasks, answers, strict=True), key=lambda row: row[0]):
            self._groups.append((task, [answer for _, answer in rows]))
        if any(isinstance(task, Task) and len(group) == 1 for task, group in self._groups):
            raise InputError(GROUP_OF_ONE)

    async def judge(self, judge: ConnectedJudge, ranks: Ranks) -> list[Outcome]:
        """Ranks share whole groups, since a tournament's later rounds depend on its earlier ones."""
        groups = ranks.share(self._groups)
        outcomes = []
        for (task, answers), tournament in zip(groups, await judge.tournaments(groups), strict=True):
            failure = judge.task_failure(task, "pairwise")
            error = failure.message if failure else tournament.error
            outcomes += [Outcome(error=error)] * len(answers) if error else _outcomes_of(tournament, len(answers))
        return outcomes

    def outcomes(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        return list(outcomes)


def _outcomes_of(tournament: Tournament, size: int) -> list[Outcome]:
    rates = tournament.win_rates()
    outcomes = []
    for i in range(size):
        verdict, side = tournament.verdict_of(i) or (Verdict(), 0)
        # One match says little of a rubric, and under each the win rates of a group average 0.5.
        outcomes.append(_outcome(replace(verdict, rubrics={}), rates.get(i), tournament.failures.get(i), side))
    return outcomes


Scoring = Absolute | AgainstBaseline | WithinGroup


def _outcome(result: Grade | Verdict, reward: float | None, failure: str | None, side: int = 0) -> Outcome:
    if result.blame in ("row", "judge"):
        return Outcome(error=result.error, is_judges_error=result.blame == "judge")
    # A verdict lists the critiques with A shown first, then those with B shown first.
    critiques = result.feedback[len(result.feedback) // 2 :] if side == 1 else result.feedback
    if isinstance(result, Grade):
        appeals, criteria = result.appeals, result.criteria
        rubrics = {name: reward_of(score) for name, score in result.rubrics.items()}
    else:
        appeals, criteria, rubrics = result.appeals_of(side), result.criteria_of(side), result.rubrics
    return Outcome(
        reward=None if failure else reward,
        failure=failure,
        label_mass=result.label_mass,
        critique=critiques[0] if critiques else "",
        appeals=tuple(appeals),
        rubrics={} if failure else rubrics,
        criteria=criteria,
    )


def whole_groups_unjudged(outcomes: Sequence[Outcome], tasks: Sequence[MaybeTask]) -> list[Outcome]:
    """Where the judge failed on one completion, its whole group gets that error.

    Beside a second reward function TRL counts a missing reward as 0, which is harmless only if the group shares it.
    """
    result: list[Outcome] = []
    for _, rows in itertools.groupby(zip(outcomes, tasks, strict=True), key=lambda row: row[1]):
        group = [outcome for outcome, _ in rows]
        struck = next((outcome for outcome in group if outcome.is_judges_error), None)
        result += [struck] * len(group) if struck else group
    return result
