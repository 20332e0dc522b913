"""What keeps an answer from the judge, and the result that it gets unread."""

from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.errors import Failure
from prometheus_reward.judging.reader import Reader
from prometheus_reward.judging.rules import broken_rule
from prometheus_reward.prompts import Case, Format, Misfit
from prometheus_reward.results import Grade, Rule, Verdict
from prometheus_reward.rows import Conversation, MaybeAnswer, MaybeTask


@dataclass(frozen=True)
class Obstacle:
    """At most one field is set."""

    task_error: str | None = None
    rule: Rule | None = None
    answer_error: str | None = None

    @property
    def cause(self) -> str | None:
        return self.task_error or self.rule or self.answer_error


def case_of(task: MaybeTask, *answers: MaybeAnswer) -> Case | None:
    """None if the row is malformed or an answer breaks a rule."""
    if isinstance(task, Failure):
        return None
    sound = []
    for answer in answers:
        if isinstance(answer, Failure) or broken_rule(answer, task.prompt):
            return None
        sound.append(answer)
    return Case(task, tuple(sound))


def find(reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Obstacle]:
    """What keeps each answer from the reader. A fault of the task comes first, since a whole group shares it."""
    places = len(reader.format.answer_sections)
    cases = [
        Case(task, (Conversation(()) if isinstance(answer, Failure) else answer,) * places)
        for task, answer in rows
        if not isinstance(task, Failure)
    ]
    misfits = iter(reader.misfits(cases))

    def obstacle(task: MaybeTask, answer: MaybeAnswer) -> Obstacle:
        if isinstance(task, Failure):
            return Obstacle(task_error=task.message)
        misfit = next(misfits) or Misfit()
        if misfit.task_error:
            return Obstacle(task_error=misfit.task_error)
        if isinstance(answer, Failure):
            return Obstacle(answer_error=answer.message)
        if rule := broken_rule(answer, task.prompt):
            return Obstacle(rule=rule)
        return Obstacle(answer_error=misfit.answer_error)

    return [obstacle(task, answer) for task, answer in rows]


def grade_unread(obstacle: Obstacle, format_: Format) -> Grade:
    if obstacle.task_error:
        return Grade(error=obstacle.task_error, blame="row")
    if obstacle.rule:
        return Grade(format_.lowest, rule=obstacle.rule, values=format_.values)
    return Grade(error=obstacle.answer_error, blame="completion")


def verdict_unread(a: Obstacle, b: Obstacle) -> Verdict:
    """On a pair whose answers are equal, or of which one has an obstacle."""
    if a.task_error:
        return Verdict(error=a.task_error, blame="row")
    rule = a.rule or b.rule
    failures = (a.cause, b.cause)
    if error := a.answer_error or b.answer_error:
        return Verdict(rule=rule, error=error, blame="completion", failures=failures)
    if a.rule and not b.rule:
        return Verdict(0.0, rule=rule, failures=failures)
    if b.rule and not a.rule:
        return Verdict(1.0, rule=rule, failures=failures)
    return Verdict(0.5, rule=rule, failures=failures)
