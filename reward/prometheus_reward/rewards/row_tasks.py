"""Reading the task that a trainer's row is judged by, and dropping some of its checklist's criteria at random."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.errors import Failure, InputError, SettingNeeded
from prometheus_reward.rewards.scoring import RewardRow, groups_of
from prometheus_reward.rows import (
    REFERENCE_COLUMNS,
    TASK_COLUMNS,
    AnyRubric,
    Checklist,
    ColumnMap,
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
    """A reader of tasks from a dataset's rows. At the first row it logs the rubric and the columns that go unused."""

    column_map: ColumnMap
    read_elsewhere: Sequence[str]
    """Columns that are in use, although no task is read from them."""
    _has_reported: bool = False

    def __post_init__(self) -> None:
        self.column_map.check_names(TASK_COLUMNS)

    def task(self, row: Mapping[str, Any], rubric: AnyRubric | None) -> MaybeTask:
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
        # This is a warning because by default Python shows no lower level.
        logger.warning("%s", " ".join(sentences))


def with_criteria_dropped(rows: Sequence[RewardRow], share: float, seed: int) -> list[RewardRow]:
    """Drop a share of each checklist's criteria. A group's rows lose the same ones, so that their rewards compare.

    The draw is seeded by the group's answers. So it differs each time that a prompt is sampled, and is the same on all
    ranks and after a resume.
    """
    results = []
    for group in groups_of(rows):
        task = group[0].task
        if isinstance(task, Task):
            answers = sorted(repr(row.answer) for row in group)
            rng = random.Random(key_of([seed, task.prompt.text, answers]))
            task = replace(task, rubric=_drop_from_rubric(task.rubric, share, rng))
        results += [replace(row, task=task) for row in group]
    return results


def _drop_from_rubric(rubric: AnyRubric, share: float, rng: random.Random) -> AnyRubric:
    if isinstance(rubric, WeightedRubrics):
        parts = [_drop_from(each, share, rng) if isinstance(each, Checklist) else each for each in rubric.rubrics]
        return replace(rubric, rubrics=tuple(parts))
    return _drop_from(rubric, share, rng) if isinstance(rubric, Checklist) else rubric


def _drop_from(checklist: Checklist, share: float, rng: random.Random) -> Checklist:
    criteria = checklist.criteria
    # The count is rounded at random, so that short lists lose their share too.
    count = max(1, int((1 - share) * len(criteria) + rng.random()))
    # One criterion that earns points must stay. With only faults left, saying nothing of use would score highest.
    needed = [i for i, each in enumerate(criteria) if each.points > 0]
    needed = needed or [i for i, each in enumerate(criteria) if each.points]
    kept = rng.sample(range(len(criteria)), count)
    if set(kept).isdisjoint(needed):
        kept[0] = rng.choice(needed)
    return Checklist(criteria[i] for i in sorted(kept))
