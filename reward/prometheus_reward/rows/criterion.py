"""One item of a checklist, in the shapes that people and datasets give it."""

import functools
import logging
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.messages import require_unicode

logger = logging.getLogger(__name__)

TEXT_KEYS = ("criterion", "requirement", "description", "text")
_POINTS_KEYS = ("points", "weight")
# Rubrics as Rewards starts each description with its category.
_CATEGORY = re.compile(r"(essential|important|optional|pitfall) criteri(?:a|on): *", re.IGNORECASE)
_SUBJECT = r"(?:(?:it|the (?:response|answer|solution|explanation|model)) )?"
_NOT = r"(?:does|do|must|should)(?: not|n['\u2019]t)|never"
_AVOIDS = r"(?:must |should )?avoids?"
_NEGATED = re.compile(rf"{_SUBJECT}(?:{_NOT}|{_AVOIDS}|refrains)\b", re.IGNORECASE)
_LEADING_NOT = re.compile(rf"{_SUBJECT}(?:{_NOT}|fails to|{_AVOIDS}(?= \w+ing\b)) +", re.IGNORECASE)
_SECOND_CLAUSE = re.compile(r"\b(?:and|but|instead|rather|only|just|while|nor)\b|;|[.?!]\s+[A-Z]|\n")
_OMISSION = re.compile(r"does not mention (?!(?:any )?(?:incorrect|wrong|irrelevant|unrelated|unnec))", re.IGNORECASE)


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
        return _as_written(Criterion(*item))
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
    # Beside a key that we don't know, the points may be misspelled.
    if points is None and given.keys() <= {*TEXT_KEYS, "title", "tags"}:
        points = 1
    criterion = Criterion(text, points, given.get("tags", ()))

    if category := _CATEGORY.match(criterion.text):
        tags = (*criterion.tags, category[1].lower())
        return _as_pitfalls_are_meant(Criterion(criterion.text[category.end() :], points, tags))
    if given.get("title") and given.get("description"):
        return _as_pitfalls_are_meant(criterion)
    return _as_written(criterion)


def _first_given(given: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Arrow fills the keys that an item lacks with None."""
    return next((given[key] for key in keys if given.get(key) is not None), None)


def _as_pitfalls_are_meant(criterion: Criterion) -> Criterion:
    """Rubrics as Rewards gives negative points to "Does not recommend aspirin", which a good answer meets.

    But its authors ask for omissions to be worded "Does not mention", and such a sentence is the fault itself.
    """
    if criterion.points < 0 and _NEGATED.match(criterion.text) and not _OMISSION.match(criterion.text):
        return Criterion(criterion.text, -criterion.points, criterion.tags)
    return criterion


def _as_written(criterion: Criterion) -> Criterion:
    if criterion.points < 0 and _NEGATED.match(criterion.text):
        _warn_of_negated_faults()
    return criterion


@functools.cache
def _warn_of_negated_faults() -> None:
    logger.warning(
        'A criterion worded like "Does not ..." has negative points, so an answer loses them if that sentence is true. '
        "That is right for an omission. If it says what a good answer avoids, make its points positive."
    )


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
