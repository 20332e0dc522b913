"""One item of a checklist, in the shapes that people and datasets give it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.messages import require_unicode
from prometheus_reward.rows.pitfalls import AVOIDS, NOT, SUBJECT, points_as_meant, points_as_written

TEXT_KEYS = ("criterion", "requirement", "description", "text")
_POINTS_KEYS = ("points", "weight")
_OPTIONAL_KEYS = ("title", "name", "tags", "tag")
# Rubrics as Rewards starts each description with its category.
_CATEGORY = re.compile(r"(essential|important|optional|pitfall) criteri(?:a|on): *", re.IGNORECASE)
_LEADING_NOT = re.compile(rf"{SUBJECT}(?:{NOT}|fails to|{AVOIDS}(?= \w+ing\b)) +", re.IGNORECASE)
_SECOND_CLAUSE = re.compile(r"\b(?:and|but|instead|rather|only|just|while|nor)\b|;|[.?!]\s+[A-Z]|\n")
# A bare sentence that was meant to have points, such as `- (Promises a refund, -3)` in YAML.
_HAS_POINTS_IN_TEXT = re.compile(r"^\(.*,\s*[-+]?[\d.]+\)$|[,:;]\s*[-+][\d.]+$|\([-+][\d.]+\)$|^pitfall criteri", re.I)


@dataclass(frozen=True)
class Criterion:
    """A statement about an answer, which gets `points` if it is true. Negative points are for a fault."""

    text: str
    points: float = 1
    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"A criterion needs a sentence to judge by, not {self.text!r:.60}.")
        object.__setattr__(self, "text", self.text.strip())
        object.__setattr__(self, "points", _points(self.points, self.text))
        object.__setattr__(self, "tags", _tags(self.tags))
        require_unicode("".join([self.text, *self.tags]), "A criterion")

    @property
    def without_negation(self) -> str | None:
        """For "Does not blame the user", "Blame the user". None unless a negation plainly covers the whole text."""
        negation = _LEADING_NOT.match(self.text)
        if not negation or _SECOND_CLAUSE.search(self.text):
            return None
        rest = self.text[negation.end() :]
        return rest[0].upper() + rest[1:]


def criterion_of(item: Any) -> Criterion:
    """From text, from `(text, points)` with or without tags, or from a mapping."""
    if isinstance(item, Criterion):
        return item
    if isinstance(item, Mapping):
        return _from_mapping(item)
    if isinstance(item, list | tuple) and len(item) in (2, 3):
        return _with_points(Criterion(*item), points_as_written)
    if isinstance(item, str) and _HAS_POINTS_IN_TEXT.search(item.strip()):
        raise InputError(f"The criterion {item!r:.60} needs its points apart from its text, as in [text, -3].")
    return Criterion(item)


def is_criterion(value: Any) -> bool:
    """Whether it can only be a checklist's item, and not a rubric."""
    if isinstance(value, Mapping):
        return any(str(key).lower() in TEXT_KEYS for key in value)
    if isinstance(value, list | tuple):
        return len(value) in (2, 3) and isinstance(value[0], str) and isinstance(value[1], Real)
    return isinstance(value, Criterion)


def lacks_points(item: Any) -> bool:
    """Whether it would get one point for want of its own."""
    if isinstance(item, Mapping):
        keys = {str(key).strip().lower() for key in item}
        return not keys.isdisjoint(TEXT_KEYS) and keys.isdisjoint(_POINTS_KEYS)
    return isinstance(item, str)


def _from_mapping(item: Mapping[Any, Any]) -> Criterion:
    given = {str(key).strip().lower(): value for key, value in item.items()}
    text = _first_given(given, TEXT_KEYS)
    if text is None and len(item) == 1 and given.keys().isdisjoint([*TEXT_KEYS, *_POINTS_KEYS]):
        return criterion_of(next(iter(item.items())))  # In YAML, `- Gives a next step: 5`.
    if text is None:
        raise InputError(f"A checklist's item needs its sentence in `criterion`: {dict(item)!r:.100}.")
    points = _first_given(given, _POINTS_KEYS)
    if points is None:
        if unknown := given.keys() - {*TEXT_KEYS, *_OPTIONAL_KEYS}:  # The points may be empty or misspelled.
            raise InputError(f"The criterion {text!r:.60} needs a number as its `points`. See its `{min(unknown)}`.")
        points = 1
    criterion = Criterion(text, points, _first_given(given, ("tags", "tag")))

    category = _CATEGORY.match(criterion.text)
    if category:
        criterion = Criterion(criterion.text[category.end() :], points, (*criterion.tags, category[1].lower()))
    is_rubrics_as_rewards = category or (given.get("title") and given.get("description"))
    return _with_points(criterion, points_as_meant if is_rubrics_as_rewards else points_as_written)


def _first_given(given: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Arrow fills the keys that an item lacks with None."""
    return next((given[key] for key in keys if given.get(key) is not None), None)


def _with_points(criterion: Criterion, points_of: Callable[[str, float], float]) -> Criterion:
    points = points_of(criterion.text, criterion.points)
    return criterion if points == criterion.points else replace(criterion, points=points)


def _points(value: Any, text: str) -> float:
    try:
        points = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        points = math.nan
    if not math.isfinite(points):
        raise InputError(f"The criterion {text!r:.60} needs a number as its `points`, not {value!r:.40}.")
    return points


def _tags(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}:{tag}" for key, tag in value.items() if tag and isinstance(tag, str)]
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    tags = (str(tag).strip() for tag in value if tag is not None)
    return tuple(dict.fromkeys(filter(None, tags)))
