"""What verl's `ground_truth` and OpenRLHF's label say about a row."""

import json
from collections.abc import Mapping
from typing import Any

from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS, decoded, is_chat, is_criterion


def columns_in_label(label: Any, is_reference: bool = True) -> dict[str, Any]:
    """A label is a mapping of the row's columns, a checklist, or else the reference answer. Each may be JSON text."""
    value = decoded(label)
    if isinstance(value, Mapping):
        columns = {str(name).lower(): cell for name, cell in value.items()}
        if not columns.keys().isdisjoint([*RUBRIC_COLUMNS, *REFERENCE_COLUMNS]):
            return columns
    if isinstance(value, list) and any(map(is_criterion, value)):
        return {"rubrics": value}
    if not is_reference or label in ([], {}):
        return {}
    if isinstance(label, Mapping | list) and not is_chat(label):  # Such as several right answers.
        return {"reference": json.dumps(label, ensure_ascii=False, default=str)}
    return {"reference": label}
