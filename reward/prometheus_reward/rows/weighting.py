"""Several rubrics as one, by their weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.rubric import Rubric, RubricLike


@dataclass(frozen=True)
class WeightedRubrics:
    rubrics: tuple[Rubric | None, ...]
    """None stands for each row's own rubric."""
    weights: tuple[float, ...]
    """They sum to 1."""

    @staticmethod
    def load(rubric: RubricLike | None = None, rubrics: Mapping[Any, float] | None = None) -> "WeightedRubrics":
        """From one rubric, from a mapping of rubrics to their weights, or from neither."""
        if rubrics is None:
            return WeightedRubrics((None if rubric is None else Rubric.load(rubric),), (1.0,))
        if rubric is not None:
            raise InputError("Pass `rubric` or `rubrics`, not both.")
        if not rubrics or not all(0 < weight < math.inf for weight in rubrics.values()):
            raise InputError("`rubrics` needs at least one rubric, and a positive weight for each.")
        total = sum(rubrics.values())
        return WeightedRubrics(
            tuple(None if each is None else Rubric.load(each) for each in rubrics),
            tuple(weight / total for weight in rubrics.values()),
        )

    def mean(self, values: Sequence[float | None]) -> float | None:
        """Of one value for each rubric. None if any is missing, since a mean of the rest would be another reward."""
        total = 0.0
        for weight, value in zip(self.weights, values, strict=True):
            if value is None:
                return None
            total += weight * value
        return total
