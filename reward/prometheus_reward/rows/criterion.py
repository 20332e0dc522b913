"""One item of a checklist."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.messages import require_unicode


@dataclass(frozen=True)
class Criterion:
    """A statement about an answer, which gets `points` if it is true. Negative points are for a fault."""

    text: str
    points: float = 1
    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"A criterion needs a sentence to judge by, not {self.text!r:.60}.")
        points = as_number(self.points)
        if points is None:
            raise InputError(
                f"The criterion {self.text!r:.60} needs a number as its `points`, not {self.points!r:.40}."
            )
        object.__setattr__(self, "text", self.text.strip())
        object.__setattr__(self, "points", points)
        object.__setattr__(self, "tags", _tags(self.tags))
        require_unicode("".join([self.text, *self.tags]), "A criterion")


def as_number(value: Any) -> float | None:
    """The finite number that a value is or spells, if there is one."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _tags(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}:{tag}" for key, tag in value.items() if tag and isinstance(tag, str)]
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    tags = (str(tag).strip() for tag in value if tag is not None)
    return tuple(dict.fromkeys(filter(None, tags)))
