"""The task that a trainer's row is judged by: read from its columns, and with some criteria dropped if asked."""

import itertools
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.errors import Failure, InputError, SettingNeeded
from prometheus_reward.rows import (
    REFERENCE_COLUMNS,
    TASK_COLUMNS,
    AnyRubric,
    Checklist,
    ColumnMap,
    MaybeAnswer,
    MaybeTask,
    Task,
    WeightedRubrics,
    at_path,
    checked,
    task_of_row,
    unused_in_words,
)
from prometheus_reward.runtime import key_of

logger = logging.getLogger(__name__)


_PASSED_BY_TRAINERS = ("prompt", "tools", "chat_template_kwargs", "completion_ids", "environments")
_MISSING = object()


@dataclass
class DatasetColumns:
    column_map: ColumnMap
    read_elsewhere: Sequence[str]
    """Columns that are in use, although no task is read from them."""
    _has_reported: bool = False

    def __post_init__(self) -> None:
        self.column_map.check_names(TASK_COLUMNS)

    def task(self, row: Mapping[str, Any], rubric: AnyRubric | None) -> MaybeTask:
        """The first call logs the rubric in force, and the columns that are not read."""
        found = self.column_map.find(row)
        unused = self.column_map.unused(row, [*found.values(), *_PASSED_BY_TRAINERS, *self.read_elsewhere])
        values = {ours: at_path(row, path) for ours, path in found.items()}
        if not self._has_reported:
            self._require_named_columns(row)
        try:
            settled = checked("row", self.column_map.settled, values, {name: row[name] for name in unused})
        except SettingNeeded as error:
            raise SettingNeeded(f"{error} As an argument, --column a=b is columns={{'a': 'b'}}.") from None
        if not self._has_reported:
            self._report(found, unused)
        if isinstance(settled, Failure):
            return settled
        return task_of_row(settled | {"prompt": row.get("prompt"), "tools": row.get("tools")}, rubric)

    def _require_named_columns(self, row: Mapping[str, Any]) -> None:
        for path in filter(None, self.column_map.columns.values()):
            if at_path(row, path, if_no_key=_MISSING) is _MISSING:
                raise InputError(
                    f"There is no column {path!r}. The row's columns are: {', '.join(row):.500}. "
                    "If only some rows have that key, give it to the others as None."
                )

    def _report(self, found: Mapping[str, str], unused: Sequence[str]) -> None:
        self._has_reported = True
        sentences = [f"Rubric: {self.column_map.rubric_in_words(found):.200}."]
        sentences += [f"Reference: from {found[name]!r}." for name in REFERENCE_COLUMNS if name in found]
        partly_read = {path.partition(".")[0] for path in found.values()}
        if names := [name for name in unused if name not in partly_read]:
            sentences.append(unused_in_words(names))
        # It is a warning because Python shows nothing lower unless it is asked to.
        logger.warning("%s", " ".join(sentences))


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
