"""The user's choice of rubric, which may combine several rubrics by their weights."""

import functools
import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import yaml

from prometheus_reward.errors import InputError
from prometheus_reward.rows.checklist import Checklist, ItemFormat
from prometheus_reward.rows.rubric import DEFAULT_RUBRIC, Rubric, RubricLike, is_rubric_file

OWN = "own"
"""The name that stands for each row's own rubric in a mapping of several rubrics."""
_NAME_WIDTH = 60


@dataclass(frozen=True)
class WeightedRubrics:
    rubrics: tuple[Rubric | Checklist | None, ...]
    """None stands for each row's own rubric. In a `Task`, it has been replaced by that rubric."""
    weights: tuple[float, ...]
    """The weight of each rubric. They sum to 1."""
    names: tuple[str, ...]
    """The name of each rubric in results and logs."""


AnyRubric = Rubric | Checklist | WeightedRubrics


@dataclass(frozen=True)
class RubricChoice:
    """What a user asks all rows to be judged by: one rubric, several with their weights, or neither."""

    rubric: RubricLike | None = None
    rubrics: Mapping[Any, float] | str | None = None
    """Maps each rubric to its weight. A flag gives the mapping as JSON or YAML text."""
    negative_points: str | None = None
    """How to read negative points, in these checklists and in the rows' own. See `NEGATIVE_POINTS_HELP`."""

    @property
    def name(self) -> str | None:
        """The choice as the user wrote it, or None if they made none."""
        given = self.rubrics if self.rubric is None else self.rubric
        return None if given is None else str(given)

    def load(self) -> AnyRubric | None:
        """Return the chosen rubric, or None if each row is judged by its own."""
        load = functools.partial(Rubric.load, item_format=ItemFormat(negative_points=self.negative_points))
        if self.rubrics is None:
            return None if self.rubric is None else load(self.rubric)
        if self.rubric is not None:
            raise InputError("Pass `rubric` or `rubrics`, not both.")
        weights = _weights(self.rubrics)
        rubrics = tuple(None if source in (None, OWN) else load(source) for source in weights)
        if len(rubrics) == 1:
            return rubrics[0]
        total = sum(weights.values())
        names = _distinct([_name(source) for source in weights])
        return WeightedRubrics(rubrics, tuple(weight / total for weight in weights.values()), names)


def rubrics_in(rubric: AnyRubric | None) -> tuple[Rubric | Checklist | None, ...]:
    return rubric.rubrics if isinstance(rubric, WeightedRubrics) else (rubric,)


def lowest_reward(rubric: AnyRubric | None) -> float:
    """Return the lowest possible reward, which is 0 unless a checklist's faults can take it below that."""
    if isinstance(rubric, WeightedRubrics):
        return sum(weight * lowest_reward(each) for weight, each in zip(rubric.weights, rubric.rubrics, strict=True))
    return rubric.lowest_reward if isinstance(rubric, Checklist) else 0.0


def rubric_in_words(rubric: AnyRubric | None) -> str:
    if isinstance(rubric, WeightedRubrics):
        return " + ".join(f"{weight:.2g} {name}" for weight, name in zip(rubric.weights, rubric.names, strict=True))
    if isinstance(rubric, Checklist):
        return "the checklist " + "; ".join(f"{each.text} ({each.points:+g})" for each in rubric.criteria)
    return rubric.criteria if rubric else f"each row's own, else {DEFAULT_RUBRIC}"


def _weights(given: Any) -> Mapping[Any, float]:
    try:
        weights = yaml.safe_load(given) if isinstance(given, str) else given
    except yaml.YAMLError:
        weights = None
    if not isinstance(weights, Mapping):
        raise InputError('`rubrics` must be a mapping from rubric to weight, as {"helpfulness": 7, "honesty": 3}.')
    if not weights or not all(isinstance(each, Real) and 0 < float(each) < math.inf for each in weights.values()):
        raise InputError(
            "`rubrics` needs at least one rubric, and a positive weight after a colon and a space for each."
        )
    return weights


def _name(source: Any) -> str:
    if source is None:
        return OWN
    if isinstance(source, Checklist | tuple):
        return "checklist"
    text = source.criteria if isinstance(source, Rubric) else str(source).strip()
    if is_rubric_file(text):
        return Path(text).stem
    return textwrap.shorten(text, _NAME_WIDTH, placeholder="") or text[:_NAME_WIDTH]


def _distinct(names: list[str]) -> tuple[str, ...]:
    """Return the names, with a number after each that occurs more than once."""
    return tuple(name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1))
