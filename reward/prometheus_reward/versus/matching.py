"""From two files' entries to matchups. Neither the order of the rows nor that of the files changes which there are."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.rows import (
    REFERENCE_COLUMNS,
    RUBRIC_COLUMNS,
    AnyRubric,
    MaybeAnswer,
    MaybeTask,
    is_blank,
    task_of_row,
)
from prometheus_reward.versus.files import Entry, Side, as_matched
from prometheus_reward.versus.matchups import Matchup

Entries = Mapping[MaybeTask, Entry]

_MOST_PAIRS_TO_BALANCE = 64
_RUBRICS_DIFFER = Failure("different rubrics: the files disagree on this prompt's; choose one with --rubric")
_REFERENCES_DIFFER = Failure(
    "different references: the files disagree on this prompt's; ignore one file's, as with --column-b reference="
)


def matchups_of(a: Side, b: Side, rubric: AnyRubric | None) -> list[Matchup]:
    """For the prompts that both sides have."""
    matchups = []
    for prompt in sorted(a.entries.keys() & b.entries.keys(), key=repr):
        for task, of_a, of_b in _opponents(a.entries[prompt], b.entries[prompt], rubric):
            category = " / ".join(sorted(of_a.categories | of_b.categories)) or None
            given = of_a.values["prompt"]
            matchups += [Matchup(task, *answers, category, given) for answers in _pairs(of_a.answers, of_b.answers)]
    return matchups


def _opponents(a: Entries, b: Entries, rubric: AnyRubric | None) -> Iterator[tuple[MaybeTask, Entry, Entry]]:
    """One prompt's entries, paired, with the task that both are judged on."""
    pairs = {(own, other) for own in a for other in _partners(own, a[own], b, rubric)}
    pairs |= {(other, own) for own in b for other in _partners(own, b[own], a, rubric)}
    for of_a, of_b in sorted(pairs, key=repr):
        task = of_a if of_a == of_b else _shared_task(a[of_a], b[of_b], rubric)
        yield task, a[of_a], b[of_b]


def _partners(task: MaybeTask, entry: Entry, others: Entries, rubric: AnyRubric | None) -> list[MaybeTask]:
    """The entry with the same task, else those that agree with it. Failing that any, so that the error is reported."""
    if task in others:
        return [task]
    agreeing = [key for key, other in others.items() if not isinstance(_shared_task(entry, other, rubric), Failure)]
    return agreeing or [min(others, key=repr)]


def _shared_task(a: Entry, b: Entry, rubric: AnyRubric | None) -> MaybeTask:
    """A rubric or a reference that only one file gives holds for both."""
    tasks = [task_of_row(_filled_in(own.values, other.values), rubric) for own, other in ((a, b), (b, a))]
    first, second = sorted(tasks, key=repr)
    if isinstance(first, Failure):
        return first
    if isinstance(second, Failure):
        return second
    if first.rubric != second.rubric:
        return _RUBRICS_DIFFER
    if len({task.reference and as_matched(task.reference) for task in (first, second)}) > 1:
        return _REFERENCES_DIFFER
    return replace(first, prompt=as_matched(first.prompt))


def _filled_in(own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(own)
    for columns in (RUBRIC_COLUMNS, REFERENCE_COLUMNS):
        if all(is_blank(own.get(name)) for name in columns):
            values |= {name: other.get(name) for name in columns}
    return values


def _pairs(a: Sequence[MaybeAnswer], b: Sequence[MaybeAnswer]) -> list[tuple[MaybeAnswer, MaybeAnswer]]:
    """Every answer plays, and as often as the others of its side, unless that takes too many pairs."""
    count = math.lcm(len(a), len(b))
    if count > _MOST_PAIRS_TO_BALANCE:
        count = max(len(a), len(b))
    a, b = _shuffled(a), _shuffled(b)
    return [(a[i % len(a)], b[i % len(b)]) for i in range(count)]


def _shuffled(answers: Sequence[MaybeAnswer]) -> list[MaybeAnswer]:
    """By their content. Left in a file's order, best might meet best, which is not how two samples meet."""
    ordered = sorted(answers, key=repr)
    if len(ordered) > 1:
        random.Random(repr(ordered)).shuffle(ordered)
    return ordered
