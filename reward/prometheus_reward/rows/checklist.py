"""A rubric that is a list of criteria with points."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.criterion import TEXT_KEYS, Criterion, criterion_of, lacks_points

MAX_CRITERIA = 256


@dataclass(frozen=True, init=False)
class Checklist:
    """Criteria that are judged one by one, as in `Checklist([("Gives a next step", 5), ("Promises a refund", -3)])`.

    An item is `(sentence, points)`, `(sentence, points, tags)` or a dataset's mapping. Bare sentences all count alike.
    """

    criteria: tuple[Criterion, ...]

    def __init__(self, criteria: Iterable[Any]) -> None:
        items = _items(criteria)
        if len(items) > MAX_CRITERIA:
            raise InputError(f"A checklist has at most {MAX_CRITERIA} criteria, not {len(items):,}.")
        object.__setattr__(self, "criteria", tuple(map(criterion_of, items)))
        unpointed = [each for each, item in zip(self.criteria, items, strict=True) if lacks_points(item)]
        if 0 < len(unpointed) < len(items):  # It may be a fault that has lost its minus.
            raise InputError(f"The criterion {unpointed[0].text!r:.60} has no points, although others do. Add them.")
        if not any(criterion.points for criterion in self.criteria):
            raise InputError("A checklist needs at least one criterion whose points aren't 0.")


def has_columns_of_criteria(mapping: Mapping[Any, Any]) -> bool:
    """Older Arrow datasets hold a list of mappings as one mapping of lists."""
    return any(isinstance(mapping.get(key), list) for key in TEXT_KEYS)


def _items(criteria: Any) -> list[Any]:
    if isinstance(criteria, str | bytes) or not isinstance(criteria, Iterable):
        raise InputError('A checklist is a list of criteria, such as [("Gives a next step", 5)].')
    if not isinstance(criteria, Mapping):
        return list(criteria)
    if not has_columns_of_criteria(criteria):
        return list(criteria.items())
    try:
        return [dict(zip(criteria, item, strict=True)) for item in zip(*criteria.values(), strict=True)]
    except (TypeError, ValueError):
        raise InputError("A checklist's lists of criteria and of points must be equally long.") from None
