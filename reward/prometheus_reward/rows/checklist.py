"""A rubric that is a list of criteria with points."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.rows.criterion import Criterion
from prometheus_reward.rows.items import ItemFormat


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
        """The reward of an answer that has every fault and meets nothing else."""
        possible = sum(criterion.points for criterion in self.criteria if criterion.points > 0)
        faults = sum(criterion.points for criterion in self.criteria if criterion.points < 0)
        return faults / possible if possible else 0.0
