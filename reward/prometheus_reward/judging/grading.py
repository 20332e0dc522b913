"""Turning the judge's label probabilities into grades and verdicts, for rows that each have a single `Rubric`."""

from collections.abc import Sequence

from prometheus_reward.backends import Reader, Reading
from prometheus_reward.errors import Failure
from prometheus_reward.judging.rules import broken_rule
from prometheus_reward.prompts import Case, Format
from prometheus_reward.results import RULES, Grade, Rule, Verdict, chance_from_lead
from prometheus_reward.rows import Conversation, MaybeAnswer, MaybeTask


async def grades(reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Grade]:
    """Return a grade for each row. A row that is malformed or breaks a rule isn't sent to the judge."""
    cases = {i: case for i, row in enumerate(rows) if (case := _case_of(*row))}
    results = dict(zip(cases, await reader.read(list(cases.values())), strict=True))
    unread = [i for i in range(len(rows)) if i not in results]
    for i, failure in zip(unread, failures_before_reading(reader, [rows[i] for i in unread]), strict=True):
        assert failure is not None
        results[i] = failure
    return [_grade(results[i], reader.format) for i in range(len(rows))]


async def verdicts(reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer, MaybeAnswer]]) -> list[Verdict]:
    """Return a verdict for each row. The judge sees each pair in both orders, so that position doesn't matter."""
    cases = {i: case for i, (task, a, b) in enumerate(rows) if a != b and (case := _case_of(task, a, b))}
    both_orders = [order for case in cases.values() for order in (case, Case(case.task, case.answers[::-1]))]
    readings = await reader.read(both_orders)
    results = {}
    unsettled = [i for i in range(len(rows)) if i not in cases]
    for i, a_first, b_first in zip(cases, readings[::2], readings[1::2], strict=True):
        results[i] = _verdict(a_first, b_first, reader.format)
        if any(isinstance(each, Failure) and not each.reached_judge for each in (a_first, b_first)):
            unsettled.append(i)

    # For a pair that wasn't read, find out which side is at fault. If neither is known to be, its error stands.
    failures = failures_before_reading(reader, [(rows[i][0], side) for i in unsettled for side in rows[i][1:]])
    for i, of_a, of_b in zip(unsettled, failures[::2], failures[1::2], strict=True):
        if of_a or of_b or i not in results:
            results[i] = verdict_without_reading(of_a, of_b)
    return [results[i] for i in range(len(rows))]


def failures_before_reading(reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Failure | None]:
    """Return what keeps each answer from the judge, if anything. For a broken rule, the message is the rule's name."""
    places = len(reader.format.answer_sections)
    cases = [
        Case(task, (Conversation(()) if isinstance(answer, Failure) else answer,) * places)
        for task, answer in rows
        if not isinstance(task, Failure)
    ]
    all_too_long = iter(reader.too_long(cases))

    def failure_of(task: MaybeTask, answer: MaybeAnswer) -> Failure | None:
        # A fault of the task comes first, since a whole group shares it.
        if isinstance(task, Failure):
            return Failure(task.message, "row")
        too_long = next(all_too_long)
        if too_long and too_long.blame == "row":
            return too_long
        if isinstance(answer, Failure):
            return Failure(answer.message, "completion")
        if rule := broken_rule(answer, task.prompt):
            return Failure(rule, "completion")
        return too_long

    return [failure_of(task, answer) for task, answer in rows]


def verdict_without_reading(of_a: Failure | None, of_b: Failure | None) -> Verdict:
    """Return the verdict on a pair whose answers are equal, or of which at least one has failed."""
    if of_a and of_a.blame == "row":
        return Verdict(error=of_a.message, blame="row")
    rule_a, rule_b = _rule_of(of_a), _rule_of(of_b)
    causes = (of_a.message if of_a else None, of_b.message if of_b else None)
    if error := next((cause for cause in causes if cause and cause not in RULES), None):
        return Verdict(rule=rule_a or rule_b, error=error, blame="completion", failures=causes)
    p_a = 0.5
    if bool(rule_a) != bool(rule_b):
        p_a = 0.0 if rule_a else 1.0
    return Verdict(p_a, rule=rule_a or rule_b, failures=causes)


def _case_of(task: MaybeTask, *answers: MaybeAnswer) -> Case | None:
    """Return the case to show the judge, or None if the row is malformed or an answer breaks a rule."""
    if isinstance(task, Failure):
        return None
    sound = []
    for answer in answers:
        if isinstance(answer, Failure) or broken_rule(answer, task.prompt):
            return None
        sound.append(answer)
    return Case(task, tuple(sound))


def _rule_of(failure: Failure | None) -> Rule | None:
    return next((rule for rule in RULES if failure and failure.message == rule), None)


def _grade(result: Reading | Failure, format_: Format) -> Grade:
    if isinstance(result, Reading):
        return Grade(
            result.probs, result.critiques, result.label_mass, reads=result.distributions, values=format_.values
        )
    if result.blame == "completion" and (rule := _rule_of(result)):
        return Grade(format_.lowest, rule=rule, values=format_.values)
    return Grade(label_mass=result.label_mass, error=result.message, blame=result.blame)


def _verdict(a_first: Reading | Failure, b_first: Reading | Failure, format_: Format) -> Verdict:
    for reading in (a_first, b_first):
        if isinstance(reading, Failure):
            return Verdict(label_mass=reading.label_mass, error=reading.message, blame=reading.blame)
    assert isinstance(a_first, Reading) and isinstance(b_first, Reading)
    a_wins_first = format_.expected_value(a_first.probs)
    b_wins_first = format_.expected_value(b_first.probs)
    return Verdict(
        p_a=chance_from_lead((a_wins_first - b_wins_first) / 2),
        feedback=a_first.critiques + b_first.critiques,
        label_mass=(a_first.label_mass + b_first.label_mass) / 2,
        orders=(a_wins_first, 1 - b_wins_first),
    )
