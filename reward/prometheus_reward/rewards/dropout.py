"""Leaving out a share of a checklist's criteria, so that a policy can't learn just the list."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace

from prometheus_reward.rows import AnyRubric, Checklist, MaybeAnswer, MaybeTask, Task, WeightedRubrics
from prometheus_reward.runtime import key_of


def with_criteria_dropped(
    tasks: Sequence[MaybeTask], answers: Sequence[MaybeAnswer], share: float, seed: int
) -> list[MaybeTask]:
    """A group gets one mask, or its rewards couldn't be compared.

    The mask is drawn from the group's answers. So it differs each time that a prompt is sampled, and is the same on all
    ranks and after a resume.
    """
    results: list[MaybeTask] = []
    for task, rows in itertools.groupby(zip(tasks, answers, strict=True), key=lambda row: row[0]):
        group = sorted(repr(answer) for _, answer in rows)
        if isinstance(task, Task):
            rng = random.Random(key_of([seed, task.prompt.text, group]))
            task = replace(task, rubric=_thinned(task.rubric, share, rng))
        results += [task] * len(group)
    return results


def _thinned(rubric: AnyRubric, share: float, rng: random.Random) -> AnyRubric:
    if isinstance(rubric, WeightedRubrics):
        thinned = [_sample(each, share, rng) if isinstance(each, Checklist) else each for each in rubric.rubrics]
        return replace(rubric, rubrics=tuple(thinned))
    return _sample(rubric, share, rng) if isinstance(rubric, Checklist) else rubric


def _sample(checklist: Checklist, share: float, rng: random.Random) -> Checklist:
    criteria = checklist.criteria
    # Rounded at random, so that short lists lose their share too.
    count = max(1, int((1 - share) * len(criteria) + rng.random()))
    # With only faults left, saying nothing of use would get the highest reward.
    needed = [i for i, each in enumerate(criteria) if each.points > 0]
    needed = needed or [i for i, each in enumerate(criteria) if each.points]
    kept = rng.sample(range(len(criteria)), count)
    if set(kept).isdisjoint(needed):
        kept[0] = rng.choice(needed)
    return Checklist(criteria[i] for i in sorted(kept))
