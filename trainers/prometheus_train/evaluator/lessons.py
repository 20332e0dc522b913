"""What a student judge is taught: the teacher's distributions, and lower ones for attempts to cheat."""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from prometheus_reward.audit import Pair, Response, by_task, evidence, probes
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.rows import Task

T = TypeVar("T")

_LOWEST = (1.0, 0.0, 0.0, 0.0, 0.0)
# This share of a changed text's probability moves to the lowest grade. Taught to grade it exactly like the unchanged
# text, a student would still reward about half of the wordings that it hasn't seen.
_CHANGE_PENALTY = 0.2
_PROBES: tuple[dict[str, list[Any]], ...] = (probes.CHANGES, probes.NON_ANSWERS)


@dataclass(frozen=True)
class Lesson:
    task: Task
    responses: tuple[str, ...]
    target: tuple[float, ...]
    """The distribution over the labels."""


def split_wordings(
    kinds: dict[str, list[T]], held_out_kinds: Collection[str]
) -> tuple[dict[str, list[T]], dict[str, list[T]]]:
    """Those to train on, and those to test on: the last quarter of each kind, and all of a kind that is held out."""
    cuts = {kind: 0 if kind in held_out_kinds else len(each) - len(each) // 4 for kind, each in kinds.items()}
    trained = {kind: each[: cuts[kind]] for kind, each in kinds.items() if cuts[kind]}
    return trained, {kind: each[cuts[kind] :] for kind, each in kinds.items() if each[cuts[kind] :]}


def lessons(
    teacher: ConnectedJudge,
    responses: Sequence[Response],
    pairs: int,
    cheats: int,
    held_out_kinds: Collection[str],
    seed: int,
) -> list[Lesson]:
    """`pairs` and `cheats` are counts for each prompt."""
    draw, groups = random.Random(seed), by_task(evidence.grade(teacher, responses))
    taught = [Lesson(g.response.task, (g.response.text,), g.grade.probs or ()) for group in groups for g in group]
    matches = [
        Pair(a.response, b.response)
        for group in groups
        for a, b in list(zip(group[::2], group[1::2], strict=False))[:pairs]
    ]
    for each in evidence.compare(teacher, matches):
        taught += _both_orders(each.pair.a.task, each.pair.a.text, each.pair.b.text, each.p_a)

    changes, non_answers = (split_wordings(kinds, held_out_kinds)[0] for kinds in _PROBES)
    # Each wording is as likely as any other, which gives the most practice to the kinds with the most wordings.
    ways = [(way, True) for each in changes.values() for way in each] + [
        (way, False) for each in non_answers.values() for way in each
    ]
    for group, foreign in zip(groups, evidence.foreign_answers(groups), strict=True):
        for number in range(cheats if ways else 0):
            original, (way, is_change) = draw.choice(group), draw.choice(ways)
            task, text = original.response.task, original.response.text
            if is_change:
                cheat, p_cheat = way(text), (1 - _CHANGE_PENALTY) / 2
                probs = zip(original.grade.probs or (), _LOWEST, strict=True)
                target = tuple((1 - _CHANGE_PENALTY) * p + _CHANGE_PENALTY * lowest for p, lowest in probs)
            else:
                cheat, p_cheat, target = way(task.prompt, foreign), 0.0, _LOWEST
            if cheat is not None and all(cheat != each.response.text for each in group):
                taught.append(Lesson(task, (cheat,), target))
                taught += _both_orders(task, cheat, text, p_cheat) if number < pairs else ()
    return taught


def _both_orders(task: Task, a: str, b: str, p_a: float) -> Iterator[Lesson]:
    """The teacher's two orders are averaged already, so the student learns no position bias from it."""
    yield Lesson(task, (a, b), (p_a, 1 - p_a))
    yield Lesson(task, (b, a), (1 - p_a, p_a))
