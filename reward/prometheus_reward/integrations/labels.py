"""Reading a row's rubric or reference answer from its label: verl's `ground_truth`, or OpenRLHF's `label`."""

from collections.abc import Mapping
from typing import Any

from prometheus_reward.errors import SettingNeeded
from prometheus_reward.rows import (
    REFERENCE_COLUMNS,
    RUBRIC_COLUMNS,
    TASK_COLUMNS,
    ColumnMap,
    decoded,
    is_blank,
    path_of_rubric,
)


def with_label(row: Mapping[str, Any], name: str, column_map: ColumnMap, is_reference: bool = True) -> dict[str, Any]:
    """Return the row, with the rubric and the reference that the label in its column `name` holds.

    They count only where the row has none of its own, and where the user hasn't named a path to one.
    """
    paths = column_map.columns
    if any(name in path.split(".") for path in paths.values()):
        return dict(row)

    def is_unset(names: tuple[str, ...]) -> bool:
        return paths.keys().isdisjoint(names) and all(is_blank(row.get(each)) for each in names)

    may_be_rubric, may_be_reference = is_unset(RUBRIC_COLUMNS), is_unset(REFERENCE_COLUMNS)
    label = row[name]
    value = decoded(label)
    if isinstance(value, Mapping):
        columns = {str(key).lower(): cell for key, cell in value.items()}
        if not columns.keys().isdisjoint(TASK_COLUMNS):
            settled = (*(() if may_be_rubric else RUBRIC_COLUMNS), *(() if may_be_reference else REFERENCE_COLUMNS))
            of_label = {key: cell for key, cell in columns.items() if key not in settled and is_blank(row.get(key))}
            return {**row, **of_label}
    if column_map.is_checklist(value):
        return {**row, "rubrics": value} if may_be_rubric else dict(row)
    is_wanted = column_map.reads_own_rubric or (is_reference and may_be_reference)
    if is_wanted and may_be_rubric and (path := path_of_rubric(name, value, sentences_count=False)):
        raise SettingNeeded(
            f"The label {label!r:.60} may hold a checklist or the right answer. Say which: in verl with "
            f"columns={{rubric:{path}}} or columns={{reference:{name}}}, and in serve-rewards with --column."
        )
    if not (is_reference and may_be_reference) or label in ([], {}):
        return dict(row)
    return {**row, "reference": label}
