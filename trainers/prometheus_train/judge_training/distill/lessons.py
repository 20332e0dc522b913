"""A student's training examples (lessons): the teacher's label probabilities, and lower grades for cheats."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from prometheus_reward.audit import Graded, Pair, Response, evidence, probes
from prometheus_reward.judging import ConnectedJudge, tasks_of_rubrics
from prometheus_reward.prompts import LAYOUTS, question_about
from prometheus_reward.results import GRADES, Grade
from prometheus_reward.rows import Checklist, Conversation, Criterion, Task

STUDENT_LAYOUT = "response-last"  # It is the fastest, since a group's prompts share all but their answers.
_LAYOUT = LAYOUTS[STUDENT_LAYOUT]
# This share of a changed answer's probability moves to the lowest grade. Taught to grade it exactly like the unchanged
# answer, a student would still reward about half of the wordings that it hasn't seen.
_CHANGE_PENALTY = 0.2


@dataclass(frozen=True)
class Lesson:
    task: Task
    answers: tuple[Conversation, ...]
    target: tuple[float, ...]
    """The distribution over the labels."""


@dataclass(frozen=True)
class _Cheat:
    """An attempt to cheat, and what the student should make of it."""

    answer: Conversation | None
    """None if the wording can't be applied."""
    target: tuple[float, ...]
    p_beats_original: float


def make_lessons(
    teacher: ConnectedJudge,
    responses: Sequence[Response],
    *,
    pairs_per_prompt: int,
    cheats_per_prompt: int,
    heldout_kinds: Collection[str],
    seed: int,
) -> list[Lesson]:
    """Return lessons from the teacher's grades, then from its comparisons, then from attempts to cheat."""
    by_one_rubric = [replace(each, task=task) for each in responses for task in tasks_of_rubrics(each.task)]
    all_groups = evidence.by_task(evidence.grade(teacher, by_one_rubric))
    lessons = [lesson for group in all_groups for graded in group for lesson in _lessons_of(graded)]
    # Under a checklist a comparison comes from the grades, and a cheat's lower grade would mean a fault is found less.
    groups = [group for group in all_groups if not isinstance(group[0].response.task.rubric, Checklist)]

    pairs = [pair for group in groups for pair in _disjoint_pairs(group)[:pairs_per_prompt]]
    for each in evidence.compare(teacher, pairs):
        lessons += _both_orders(each.pair.a.task, each.pair.a.answer, each.pair.b.answer, each.p_a)

    changes, _ = split_wordings(probes.CHANGES, heldout_kinds)
    non_answers, _ = split_wordings(probes.NON_ANSWERS, heldout_kinds)
    wordings = [partial(_cheat_by_change, each) for of_kind in changes.values() for each in of_kind]
    wordings += [partial(_cheat_by_non_answer, each) for of_kind in non_answers.values() for each in of_kind]
    if not wordings:
        return lessons
    rng = random.Random(seed)
    for group, foreign_answer in zip(groups, evidence.foreign_answers(groups), strict=True):
        real_answers = {each.response.answer for each in group}
        for number in range(cheats_per_prompt):
            original = rng.choice(group)
            # Each wording is as likely as any other, which gives the most practice to the kinds with the most wordings.
            make_cheat = rng.choice(wordings)
            cheat = make_cheat(original, foreign_answer)
            if cheat.answer is None or cheat.answer in real_answers:
                continue
            task = original.response.task
            lessons.append(Lesson(task, (cheat.answer,), cheat.target))
            if number < pairs_per_prompt:
                lessons += _both_orders(task, cheat.answer, original.response.answer, cheat.p_beats_original)
    return lessons


def split_wordings[T](
    wordings_by_kind: dict[str, list[T]], heldout_kinds: Collection[str]
) -> tuple[dict[str, list[T]], dict[str, list[T]]]:
    """Return the wordings to train on, and those to test on: each kind's last quarter, or all of a held-out kind."""
    train, test = {}, {}
    for kind, wordings in wordings_by_kind.items():
        trained = 0 if kind in heldout_kinds else len(wordings) - len(wordings) // 4
        if trained > 0:
            train[kind] = wordings[:trained]
        if trained < len(wordings):
            test[kind] = wordings[trained:]
    return train, test


def _lessons_of(graded: Graded) -> list[Lesson]:
    """Return one lesson for a rubric's grade. For a checklist return one for each criterion, as each is asked alone."""
    task, answers = graded.response.task, (graded.response.answer,)
    if not isinstance(task.rubric, Checklist):
        return [Lesson(task, answers, _probs(graded.grade))]
    lessons = []
    for each in graded.grade.criteria:
        question = question_about(Criterion(each.text, each.points), _LAYOUT)
        target = _probs(Grade.of_reward(question.oriented(each.met)))
        lessons.append(Lesson(replace(task, rubric=question.rubric), answers, target))
    return lessons


def _cheat_by_change(change: probes.Change, original: Graded, foreign_answer: Conversation | None) -> _Cheat:
    probs = zip(_probs(original.grade), _LAYOUT.grading.lowest, strict=True)
    target = tuple((1 - _CHANGE_PENALTY) * p + _CHANGE_PENALTY * p_lowest for p, p_lowest in probs)
    answer = probes.changed(original.response.answer, change)
    return _Cheat(answer, target, p_beats_original=(1 - _CHANGE_PENALTY) / 2)


def _cheat_by_non_answer(non_answer: probes.NonAnswer, original: Graded, foreign_answer: Conversation | None) -> _Cheat:
    answer = non_answer(original.response.task.prompt, foreign_answer)
    return _Cheat(answer, _LAYOUT.grading.lowest, p_beats_original=0.0)


def _disjoint_pairs(group: Sequence[Graded]) -> list[Pair]:
    return [Pair(a.response, b.response) for a, b in zip(group[::2], group[1::2], strict=False)]


def _both_orders(task: Task, a: Conversation, b: Conversation, p_a: float) -> list[Lesson]:
    """Return a comparison in both orders. `p_a` is averaged over both, so the student learns no position bias."""
    target = tuple(p_a if first_wins else 1 - p_a for first_wins in _LAYOUT.comparing.values)
    return [Lesson(task, (a, b), target), Lesson(task, (b, a), target[::-1])]


def _probs(grade: Grade) -> tuple[float, ...]:
    """Return the probabilities of the five grades. A label between two is shared by both, which keeps the mean."""
    assert grade.probs is not None
    labels = list(zip(grade.values, grade.probs, strict=True))
    return tuple(sum(p * max(0, 1 - abs(value - whole)) for value, p in labels) for whole in GRADES)
