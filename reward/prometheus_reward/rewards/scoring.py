"""The three ways to score a training batch: by grades, against a baseline, or by comparisons within each group.

Each way takes the rows of all ranks, and judges only this rank's share. Joined in rank order, the outcomes of all
ranks line up with the rows.
"""

import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from prometheus_reward.errors import InputError
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.results import CriterionGrade, Grade, Verdict, reward_of
from prometheus_reward.rows import MaybeAnswer, MaybeTask, Task
from prometheus_reward.runtime import Ranks

GROUP_OF_ONE = (
    "A pairwise reward needs something to compare with, but a prompt has only one completion. Set num_generations "
    "to 2 or more, or name a `baseline_column`."
)


@dataclass(frozen=True)
class RewardRow:
    """One completion, with all that its reward depends on."""

    task: MaybeTask
    answer: MaybeAnswer
    baseline: MaybeAnswer
    penalty: float
    """What the completion loses for its length, and for a missing end-of-sequence token."""
    origin: list[int]
    """The rows of the trainer's `SampledBatch` that this one stands for. It is empty outside our trainers."""


@dataclass(frozen=True)
class Outcome:
    """One completion's result, before penalties. Exactly one of `reward`, `failure` and `error` is set."""

    reward: float | None = None
    failure: str | None = None
    """What the completion did wrong. It gets the lowest reward."""
    error: str | None = None
    """Why the row can't be judged, through no fault of the completion. It gets no reward."""
    label_mass: float | None = None
    critique: str = ""
    is_judges_error: bool = False
    """Whether `error` lies with the judge, in which case it may hit one completion of a group and spare the others."""
    appeals: tuple[str, ...] = ()
    rubrics: Mapping[str, float] = field(default_factory=dict)
    """The reward under each of several weighted rubrics, by its name."""
    criteria: Sequence[CriterionGrade] = ()


Scoring = Callable[[ConnectedJudge, list[RewardRow], Ranks], Awaitable[list[Outcome]]]


async def by_grades(judge: ConnectedJudge, rows: list[RewardRow], ranks: Ranks) -> list[Outcome]:
    """Score each completion by its expected grade."""
    grades = await judge.grade([(row.task, row.answer) for row in ranks.share(rows)])
    return [_outcome(grade, grade.reward, failure=grade.rule or grade.error) for grade in grades]


async def against_baseline(judge: ConnectedJudge, rows: list[RewardRow], ranks: Ranks) -> list[Outcome]:
    """Score each completion by its probability of beating the row's baseline."""
    outcomes = []
    for verdict in await judge.compare([(row.task, row.answer, row.baseline) for row in ranks.share(rows)]):
        own_failure, baseline_failure = verdict.failures
        if baseline_failure:
            outcomes.append(Outcome(error=f"unusable baseline: {baseline_failure}"))
        else:
            outcomes.append(_outcome(verdict, verdict.p_a, failure=own_failure or verdict.error))
    return outcomes


async def within_groups(judge: ConnectedJudge, rows: list[RewardRow], ranks: Ranks) -> list[Outcome]:
    """Score each completion by its mean probability of beating the others of its group."""
    # A rank takes whole groups, since a tournament's later rounds depend on its earlier ones.
    groups = [(group[0].task, [row.answer for row in group]) for group in ranks.share(groups_of(rows))]
    outcomes = []
    for (task, answers), tournament in zip(groups, await judge.tournaments(groups), strict=True):
        failure = judge.task_failure(task, "pairwise")
        if error := failure.message if failure else tournament.error:
            outcomes += [Outcome(error=error)] * len(answers)
            continue
        rates = tournament.win_rates()
        for i in range(len(answers)):
            verdict, side = tournament.verdict_of(i) or (Verdict(), 0)
            # Nothing is logged by rubric: one match says little, and a group's win rates always average 0.5.
            outcomes.append(_outcome(replace(verdict, rubrics={}), rates.get(i), tournament.failures.get(i), side))
    return outcomes


def groups_of(rows: Sequence[RewardRow]) -> list[list[RewardRow]]:
    """Split the rows into groups. A group is a run of neighbouring rows with the same task."""
    return [list(group) for _, group in itertools.groupby(rows, key=lambda row: row.task)]


def require_opponents(rows: Sequence[RewardRow]) -> None:
    """Raise if a completion is alone in its group, so that there is nothing to compare it with."""
    if any(len(group) == 1 and isinstance(group[0].task, Task) for group in groups_of(rows)):
        raise InputError(GROUP_OF_ONE)


def with_judge_errors_shared(outcomes: Sequence[Outcome], rows: Sequence[RewardRow]) -> list[Outcome]:
    """Where the judge failed on one completion, give that error to its whole group.

    Beside a second reward function TRL counts a missing reward as 0, which is harmless only if the group shares it.
    """
    result: list[Outcome] = []
    for _, pairs in itertools.groupby(zip(outcomes, rows, strict=True), key=lambda pair: pair[1].task):
        group = [outcome for outcome, _ in pairs]
        error = next((outcome for outcome in group if outcome.is_judges_error), None)
        result += [error] * len(group) if error else group
    return result


def _outcome(result: Grade | Verdict, reward: float | None, failure: str | None, side: int = 0) -> Outcome:
    """Return a completion's outcome. In a verdict, `side` is 0 if the completion was A, and 1 if it was B."""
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
