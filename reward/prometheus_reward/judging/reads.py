"""From one reader's readings to grades and verdicts, for rows that each have a single `Rubric`."""

from collections.abc import Sequence

from prometheus_reward.errors import Failure
from prometheus_reward.judging import obstacles
from prometheus_reward.judging.reader import Reader, Reading
from prometheus_reward.prompts import Case, Format, Misfit
from prometheus_reward.results import Blame, Grade, Verdict, chance_from_lead
from prometheus_reward.rows import MaybeAnswer, MaybeTask


async def grades(reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer]]) -> list[Grade]:
    cases = {i: case for i, row in enumerate(rows) if (case := obstacles.case_of(*row))}
    results = {}
    for i, reading in zip(cases, await reader.read(list(cases.values())), strict=True):
        if not isinstance(reading, Misfit):
            results[i] = _grade(reading, reader.format)

    unread = [i for i in range(len(rows)) if i not in results]
    for i, obstacle in zip(unread, obstacles.find(reader, [rows[i] for i in unread]), strict=True):
        results[i] = obstacles.grade_unread(obstacle, reader.format)
    return [results[i] for i in range(len(rows))]


async def verdicts(reader: Reader, rows: Sequence[tuple[MaybeTask, MaybeAnswer, MaybeAnswer]]) -> list[Verdict]:
    cases = {i: case for i, (task, a, b) in enumerate(rows) if a != b and (case := obstacles.case_of(task, a, b))}
    both_orders = [order for case in cases.values() for order in (case, Case(case.task, case.answers[::-1]))]
    readings = await reader.read(both_orders)
    results = {}
    for i, a_first, b_first in zip(cases, readings[::2], readings[1::2], strict=True):
        if not isinstance(a_first, Misfit) and not isinstance(b_first, Misfit):
            results[i] = _verdict(a_first, b_first, reader.format)

    unread = [i for i in range(len(rows)) if i not in results]
    found = obstacles.find(reader, [(rows[i][0], side) for i in unread for side in rows[i][1:]])
    for i, a, b in zip(unread, found[::2], found[1::2], strict=True):
        results[i] = obstacles.verdict_unread(a, b)
    return [results[i] for i in range(len(rows))]


def _grade(reading: Reading | Failure, format_: Format) -> Grade:
    if isinstance(reading, Failure):
        return Grade(label_mass=reading.label_mass, error=reading.message, blame=_blame(reading))
    values = format_.values
    return Grade(reading.probs, reading.critiques, reading.label_mass, reads=reading.distributions, values=values)


def _verdict(a_first: Reading | Failure, b_first: Reading | Failure, format_: Format) -> Verdict:
    for reading in (a_first, b_first):
        if isinstance(reading, Failure):
            return Verdict(label_mass=reading.label_mass, error=reading.message, blame=_blame(reading))
    assert isinstance(a_first, Reading) and isinstance(b_first, Reading)
    a_wins_first = format_.expected_value(a_first.probs)
    b_wins_first = format_.expected_value(b_first.probs)
    return Verdict(
        p_a=chance_from_lead((a_wins_first - b_wins_first) / 2),
        feedback=a_first.critiques + b_first.critiques,
        label_mass=(a_first.label_mass + b_first.label_mass) / 2,
        orders=(a_wins_first, 1 - b_wins_first),
    )


def _blame(failure: Failure) -> Blame:
    return "judge" if failure.engines_fault else "completion"
