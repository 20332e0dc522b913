"""Checklists (rubrics made of criteria with points), and reading them as people and datasets write them.

Points are used as written. An item whose points or sign could be meant in two ways is refused.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from prometheus_reward.errors import InputError, SettingNeeded
from prometheus_reward.rows.json_text import at_path
from prometheus_reward.rows.messages import require_unicode

_MAX_CRITERIA = 256
ITEM_KEYS = ("criterion", "points", "tags")
NEGATIVE_POINTS_HELP = (
    "What criteria with negative points describe: faults, which cost points if true, or requirements, which cost "
    "points if false. Default: faults, but stop at one that is worded like a requirement."
)
_TEXT_KEYS = ("criterion", "requirement", "description", "text")
_USUAL_KEYS = {"criterion": (*_TEXT_KEYS, "criteria"), "points": ("points", "weight"), "tags": ("tags", "tag")}
_KEYS_WITHOUT_POINTS = {*_USUAL_KEYS["criterion"], *_USUAL_KEYS["tags"], "title", "name", "id"}
PRINTED_ITEMS = re.compile(r"""\s*\[\s*[{(\[]\s*["']""")
"""The start of a list of mappings or pairs that is written as text, whether in JSON or as Python prints it."""
# The Rubrics as Rewards datasets start each description with its category.
_CATEGORY = re.compile(r"(essential|important|optional|pitfall) criteri(?:a|on): *", re.IGNORECASE)
# These patterns never change a reward. They only decide when to stop and ask.
_WORDED_AS_REQUIREMENT = re.compile(
    r"(?:it |the \w+ )?(?:must|should|shall|never|avoids?|refrains?|do not|don't)(?:n't)?\b", re.IGNORECASE
)
_NUMBER, _UNIT = r"\d{1,9}(?:[.,]\d{1,9})?", r"(?: ?[^\W\d]{1,12}\.?)?"
_OPENS, _CLOSES = r"(?:[(\[{:,;|\t]| -)[ *_]{0,3}", r"[ *_]{0,3}(?:[)\]}:,;|\t]|\.?$)"
_POINTS_IN_WORDS = re.compile(
    r"[(\[{](?=[^)\]}]{0,30}\d)[^)\]}]{0,30}\b(?:penalty|minus|deduct\w*|points?|pts?|marks?)\b", re.IGNORECASE
)
# A short last remark with a small number, in any language: "(penalty: 3)", ", lose 3" or "(3 Punkte Abzug)".
_WORDS = r"(?:[^\W\d]{1,20}[.:]? ?){0,2}"
_REMARK_WITH_NUMBER = re.compile(
    rf"(?:[(\[{{]|[,;] | - ){_WORDS}[-+]?\d\d?(?:[.,]\d)?(?: ?[^\W\d]{{1,20}}){{0,2}}[)\]}}]?\.?$"
)
_SIGNED_POINTS = re.compile(rf"(?:^|{_OPENS})[-+]{_NUMBER}{_UNIT}{_CLOSES}|^[-+]\d| [-+]{_NUMBER} \w+\.?$")
_ANY_POINTS = re.compile(rf"(?!^){_OPENS}[-+]?{_NUMBER}{_UNIT}{_CLOSES}|^\W?{_NUMBER} ?[^\W\d]{{1,12}}{_CLOSES}")


@dataclass(frozen=True)
class Criterion:
    """A statement about an answer, which gets `points` if it is true. Negative points are for a fault."""

    text: str
    points: float = 1
    tags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"A criterion needs a sentence to judge by, not {self.text!r:.60}.")
        points = _as_number(self.points)
        if points is None:
            raise InputError(
                f"The criterion {self.text!r:.60} needs a number as its `points`, not {self.points!r:.40}."
            )
        object.__setattr__(self, "text", self.text.strip())
        object.__setattr__(self, "points", points)
        object.__setattr__(self, "tags", _tags_of(self.tags))
        require_unicode("".join([self.text, *self.tags]), "A criterion")


@dataclass(frozen=True, init=False)
class Checklist:
    """Criteria that are judged one by one, as in `Checklist([("Gives a next step", 5), ("Promises a refund", -3)])`.

    An item is `(sentence, points)`, `(sentence, points, tags)` or a dataset's mapping. Bare sentences all count alike.
    `negative_points` says whether such items describe "faults" or "requirements", where their wording leaves a doubt.
    """

    criteria: tuple[Criterion, ...]

    def __init__(self, criteria: Iterable[Any], negative_points: str | None = None) -> None:
        object.__setattr__(self, "criteria", tuple(ItemFormat(negative_points=negative_points).read(criteria)))
        if not any(criterion.points for criterion in self.criteria):
            raise InputError("A checklist needs at least one criterion whose points aren't 0.")

    @property
    def lowest_reward(self) -> float:
        """The reward of an answer that has every fault and meets no other criterion."""
        possible = sum(criterion.points for criterion in self.criteria if criterion.points > 0)
        faults = sum(criterion.points for criterion in self.criteria if criterion.points < 0)
        return faults / possible if possible else 0.0


@dataclass(frozen=True)
class ItemFormat:
    """The user's settings for reading a checklist's items as criteria."""

    keys: Mapping[str, str] = field(default_factory=dict)
    """The path of each of `ITEM_KEYS` in an item, or "" to read none. "points.WORD" gives the points for a word."""
    negative_points: str | None = None

    def __post_init__(self) -> None:
        if self.negative_points not in (None, "faults", "requirements"):
            raise InputError(f"`negative_points` must be faults or requirements, not {self.negative_points!r}.")

    def read(self, checklist: Any) -> list[Criterion]:
        items = self._items(checklist)
        if len(items) > _MAX_CRITERIA:
            raise InputError(f"A checklist has at most {_MAX_CRITERIA} criteria, not {len(items):,}.")
        if all(isinstance(item, Criterion) for item in items):
            return items
        parts = list(map(self._parts, items))
        without_points = [str(text) for text, points, _ in parts if points is None]
        self.refuse_points_in_text(without_points)
        if 0 < len(without_points) < len(items):  # The item without points may be meant as a fault.
            raise InputError(f"The criterion {without_points[0]!r:.60} has no points, although others do. Add them.")
        return [self._criterion(*each) for each in parts]

    def is_table(self, mapping: Mapping[Any, Any]) -> bool:
        """Return whether the mapping stores a list of items as one list per key, as older Arrow datasets do."""
        keys = [self.keys["criterion"]] if "criterion" in self.keys else _TEXT_KEYS
        return any(isinstance(mapping.get(key), list) for key in keys)

    def refuse_points_in_text(self, sentences: Sequence[str]) -> None:
        """Raise if the sentences seem to have their points in their text, as in "Promises a refund (-3)".

        One sentence that sets a signed or a small number apart is enough. Other numbers count only if every sentence
        sets one apart.
        """
        if self.keys.get("points") == "":
            return
        texts = [re.sub("[\u2212\u2013\u2014]", "-", unicodedata.normalize("NFKC", each)).strip() for each in sentences]
        suspects = list(filter(_seems_to_give_points, texts))
        if len(texts) > 1 and all(map(_ANY_POINTS.search, texts)):
            suspects = texts
        if suspects:
            raise InputError(
                f"The criterion {suspects[0]!r:.60} may have its points in its text. Give a list with the points "
                "apart, as [sentence, -3] in each item. If these numbers aren't points, pass --column points=."
            )

    def _items(self, checklist: Any) -> list[Any]:
        if isinstance(checklist, str | bytes) or not isinstance(checklist, Iterable):
            raise InputError('A checklist is a list of criteria, such as [("Gives a next step", 5)].')
        if not isinstance(checklist, Mapping):
            return list(checklist)
        if not self.is_table(checklist):
            return list(checklist.items())
        try:
            return [dict(zip(checklist, item, strict=True)) for item in zip(*checklist.values(), strict=True)]
        except (TypeError, ValueError):
            raise InputError("A checklist's lists of criteria and of points must be equally long.") from None

    def _parts(self, item: Any) -> tuple[Any, Any, Any]:
        """Return an item's text, points and tags as given. The points are None if it has none."""
        if isinstance(item, Criterion):
            return item.text, item.points, item.tags
        if isinstance(item, Mapping):
            return self._parts_of_mapping(item)
        if not isinstance(item, list | tuple) or len(item) not in (2, 3):
            if key := self.keys.get("points"):
                raise InputError(f"The criterion {item!r:.60} has no key `{key}`. Write it as [sentence, points].")
            return item, None, ()
        text, points, *tags = item
        if tags and _as_number(tags[0]) is not None:
            raise InputError(f"The criterion {text!r:.60} has two numbers. Write decimals with a point, as in 2.5.")
        if self.keys.get("points") == "":
            points = 1
        return text, "" if points is None else points, tags[0] if tags else ()

    def _parts_of_mapping(self, item: Mapping[Any, Any]) -> tuple[Any, Any, Any]:
        given = {str(key).strip().lower(): value for key, value in item.items()}
        text, points, tags = (self._value(name, given) for name in ITEM_KEYS)
        if text is None:
            raise InputError(
                f"The item {dict(item)!r:.100} has no `{self.keys.get('criterion', 'criterion')}`. Write it as "
                "[sentence, points], or name the key of a dataset's sentences with --column criterion=KEY."
            )
        if given.get("options") is not None and len(given["options"]):
            raise InputError(f"The criterion {text!r:.60} has `options`, but a checklist's are answered yes or no.")
        if at_path(given, "tags.verifier") == "rule":
            raise InputError(f"The item {text!r:.60} is a program's check, not a sentence for a judge. Remove it.")
        if "points" not in self.keys and given.get("weight") not in (None, points):
            raise SettingNeeded(
                f"The criterion {text!r:.60} has `points` and another `weight`. Name one, as in --column points=weight."
            )
        if points is None and self.keys.get("points") != "":
            named = {path.lower().partition(".")[0] for name, path in self.keys.items() if name != "points"}
            unread = given.keys() - _KEYS_WITHOUT_POINTS - named
            if unread or "points" in self.keys:
                raise InputError(
                    f"The criterion {text!r:.60} needs a number as its `{self.keys.get('points', 'points')}`. It has: "
                    f"{', '.join(given):.200}. Name a dataset's key with --column points=KEY, or let all criteria "
                    "count alike with --column points=."
                )
        return text, points, tags

    def _value(self, name: str, item: Mapping[str, Any]) -> Any:
        if name in self.keys:
            return at_path(item, self.keys[name])
        # Arrow fills the keys that an item lacks with None.
        return next((item[key] for key in _USUAL_KEYS[name] if item.get(key) is not None), None)

    def _criterion(self, text: Any, points: Any, tags: Any) -> Criterion:
        points = 1 if points is None else self.keys.get(f"points.{points}", points)
        if self.keys.get("points") and _as_number(points) is None:
            raise InputError(
                f"The points {points!r:.40} aren't a number. Give one with --column points.{points!s:.40}=N."
            )
        criterion = Criterion(text, points, tags)
        if category := _CATEGORY.match(criterion.text):
            criterion = Criterion(criterion.text[category.end() :], points, (*criterion.tags, category[1].lower()))
        if criterion.points >= 0 or self.negative_points == "faults":
            return criterion
        if self.negative_points == "requirements":  # A penalty for missing it is a reward for meeting it.
            return replace(criterion, points=-criterion.points)
        if _WORDED_AS_REQUIREMENT.match(criterion.text):
            raise SettingNeeded(
                f"The criterion {criterion.text!r:.80} has negative points, but may say what a good answer does. Set "
                "`negative_points` (--negative-points) to faults if such criteria cost points when they are true, or "
                "to requirements if they cost points when they are false."
            )
        return criterion


def is_criterion(value: Any) -> bool:
    """Return whether the value has the form of a checklist's item, and not that of a rubric."""
    if isinstance(value, Mapping):
        return _has_any_key(value, _TEXT_KEYS) or has_text_and_points(value)
    if isinstance(value, list | tuple):
        return len(value) in (2, 3) and isinstance(value[0], str) and isinstance(value[1], Real)
    return isinstance(value, Criterion)


def has_text_and_points(value: Any) -> bool:
    return _has_any_key(value, _USUAL_KEYS["criterion"]) and has_points(value)


def has_points(value: Any) -> bool:
    return _has_any_key(value, _USUAL_KEYS["points"])


def _has_any_key(value: Any, keys: Sequence[str]) -> bool:
    return isinstance(value, Mapping) and any(str(key).lower() in keys for key in value)


def _seems_to_give_points(text: str) -> bool:
    is_pitfall = text.lower().startswith("pitfall criteri")
    return is_pitfall or any(each.search(text) for each in (_SIGNED_POINTS, _POINTS_IN_WORDS, _REMARK_WITH_NUMBER))


def _as_number(value: Any) -> float | None:
    """Return the value as a finite number, or None if it neither is nor spells one."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _tags_of(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{key}:{tag}" for key, tag in value.items() if tag and isinstance(tag, str)]
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    tags = (str(tag).strip() for tag in value if tag is not None)
    return tuple(dict.fromkeys(filter(None, tags)))
