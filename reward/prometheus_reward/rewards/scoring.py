"""The three ways to turn a training batch into rewards under one rubric.

Each has two steps, so that ranks can share the work: `judge` does this rank's part, and `outcomes` takes the parts of
all ranks, joined in rank order.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.errors import InputError
from prometheus_reward.judging import ConnectedJudge, Match, tournaments
from prometheus_reward.results import Grade, Verdict
from prometheus_reward.rows import MaybeAnswer, MaybeTask, Task, WeightedRubrics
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
    """Why the row can't be judged whatever the completion. It gets no reward."""
    label_mass: float | None = None
    critique: str = ""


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
        self._tasks = tasks
        self._answers = answers
        self._matches: list[Match] = []
        for task, members in itertools.groupby(range(len(tasks)), key=lambda row: tasks[row]):
            group = list(members)
            if len(group) > 1:
                self._matches += tournaments.schedule(group)
            elif isinstance(task, Task):
                raise InputError(GROUP_OF_ONE)
            else:  # A lone malformed row meets itself, to get a verdict that carries its error.
                self._matches.append((group[0], group[0]))

    async def judge(self, judge: ConnectedJudge, ranks: Ranks) -> list[Verdict]:
        matches = ranks.share(self._matches)
        return await judge.compare([(self._tasks[a], self._answers[a], self._answers[b]) for a, b in matches])

    def outcomes(self, verdicts: Sequence[Verdict]) -> list[Outcome]:
        played = dict(zip(self._matches, verdicts, strict=True))
        rates = tournaments.win_rates(played)
        failures = tournaments.failures_in(played)
        # The logs show one critique for each player, if possible from a match in which it was side A.
        as_a = {a: verdict for (a, _), verdict in played.items()}
        as_b = {b: verdict for (_, b), verdict in played.items()}
        outcomes = []
        for player in range(len(self._tasks)):
            verdict = as_a.get(player) or as_b[player]
            failure = None if player in rates else failures.get(player, verdict.error)
            outcomes.append(_outcome(verdict, rates.get(player), failure, is_side_b=player not in as_a))
        return outcomes


Scoring = Absolute | AgainstBaseline | WithinGroup


def _outcome(result: Grade | Verdict, reward: float | None, failure: str | None, is_side_b: bool = False) -> Outcome:
    if result.blame == "row":
        return Outcome(error=result.error)
    # A verdict lists the critiques with A shown first, then those with B shown first.
    critiques = result.feedback[len(result.feedback) // 2 :] if is_side_b else result.feedback
    return Outcome(
        reward=None if failure else reward,
        failure=failure,
        label_mass=result.label_mass,
        critique=critiques[0] if critiques else "",
    )


def blend(outcomes: Sequence[Outcome], rubrics: WeightedRubrics) -> Outcome:
    """One completion's outcomes under several rubrics as one. An error or a failure under any rubric decides."""
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if errors:
        return Outcome(error=errors[0])
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    masses = [outcome.label_mass for outcome in outcomes if outcome.label_mass is not None]
    return Outcome(
        reward=rubrics.mean([outcome.reward for outcome in outcomes]),
        failure=failures[0] if failures else None,
        label_mass=statistics.fmean(masses) if masses else None,
        critique="\n\n".join(outcome.critique for outcome in outcomes if outcome.critique),
    )
