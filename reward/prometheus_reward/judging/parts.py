"""What checklists and weighted rubrics have in common: a row is judged in parts, whose results become one."""

import itertools
import statistics
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from prometheus_reward.results import Grade, Verdict
from prometheus_reward.rows import Task
from prometheus_reward.runtime import loop

Rows = Sequence[tuple[Any, ...]]
"""Each is a task and its answers."""
type Judging[Result] = Callable[[Rows], Awaitable[list[Result]]]


async def by_rubric[Result: (Grade, Verdict)](
    rows: Rows, kind: type, judge: Judging[Result], otherwise: Judging[Result]
) -> list[Result]:
    """`judge` gets the rows whose rubric is of that kind, and `otherwise` the rest."""
    is_of_kind = [isinstance(task, Task) and isinstance(task.rubric, kind) for task, *_ in rows]
    if not any(is_of_kind):
        return await otherwise(rows)
    matching = [row for row, matches in zip(rows, is_of_kind, strict=True) if matches]
    others = [row for row, matches in zip(rows, is_of_kind, strict=True) if not matches]
    of_matching, of_others = map(iter, await loop.gather([judge(matching), otherwise(others)]))
    return [next(of_matching if matches else of_others) for matches in is_of_kind]


async def judge_parts[Result: (Grade, Verdict)](
    rows: Rows, parts_of: Callable[[Task], list[Task]], judge: Judging[Result]
) -> list[list[Result]]:
    """For each row, a result for each part of its task. They are judged in one batch, so that they share prefixes."""
    parts = {task: parts_of(task) for task in dict.fromkeys(task for task, *_ in rows)}
    results = iter(await judge([(part, *answers) for task, *answers in rows for part in parts[task]]))
    return [list(itertools.islice(results, len(parts[task]))) for task, *_ in rows]


def deciding_failure[Result: (Grade, Verdict)](results: Sequence[Result]) -> Result | None:
    """One part that failed decides, since a mean of the rest would be another reward.

    What isn't the completion's fault comes first, so that it is never charged to it.
    """
    for blame in ("row", "judge", "completion"):
        for result in results:
            if result.blame == blame:
                return result
    return next((result for result in results if result.rule), None)


def mean_label_mass(results: Sequence[Grade | Verdict]) -> float | None:
    masses = [result.label_mass for result in results if result.label_mass is not None]
    return statistics.fmean(masses) if masses else None


def joined_critiques(of_parts: Iterable[Sequence[str]]) -> list[str]:
    """All parts' first critiques as one text, then their second ones, and so on."""
    return ["\n\n".join(critiques) for critiques in zip(*filter(None, of_parts), strict=True)]
