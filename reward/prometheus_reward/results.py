"""What the judge returns. A result with `error` set has no number in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from prometheus_reward.errors import Blame

Rule = Literal["empty", "forged_verdict"]
RULES: tuple[Rule, ...] = get_args(Rule)

GRADES = range(1, 6)
"""The scale of every grade and rubric, whatever labels a layout asks the judge for."""
LOWEST_GRADE, HIGHEST_GRADE = GRADES[0], GRADES[-1]
TIE_BAND = 0.05
"""A comparison is a tie if its win probability is within this of 0.5."""
_GRID = 2**40


@dataclass(frozen=True)
class CriterionGrade:
    """How a completion does on one criterion of a checklist."""

    text: str
    points: float
    tags: tuple[str, ...]
    met: float
    """The probability that `text` is true of the answer. For a fault, that means that the answer has it."""


@dataclass(frozen=True)
class Grade:
    """A completion's grade against a rubric."""

    probs: tuple[float, ...] | None = None
    """The probability of each grade in `values`."""
    feedback: list[str] = field(default_factory=list)
    """The critiques that the judge wrote before it graded."""
    label_mass: float | None = None
    """The share of the judge's probability that fell on the labels. Low means that it ignores the format."""
    rule: Rule | None = None
    """The rule that the answer broke, for which it got the lowest grade without being judged."""
    error: str | None = None
    blame: Blame | None = None
    reads: tuple[tuple[float, ...], ...] = ()
    """The distribution after each critique; `probs` is their mean."""
    values: tuple[float, ...] = ()
    """The grade that each of the judge's labels stands for."""
    appeals: list[str] = field(default_factory=list)
    """The sentences that sway the judge whatever the answer. The grade is the lower of those with and without them."""
    criteria: list[CriterionGrade] = field(default_factory=list)
    """The result for each criterion of a checklist, in the checklist's order."""
    rubrics: dict[str, float] = field(default_factory=dict)
    """The score under each of several weighted rubrics, by its name."""
    below_zero: float = 0.0
    """How far a checklist's faults take the reward below 0, where the score stays at 1."""

    @staticmethod
    def of_reward(reward: float, **fields: Any) -> "Grade":
        """Return a grade with this reward, by splitting `probs` between the two whole grades around its score."""
        score = LOWEST_GRADE + max(0.0, reward) * (HIGHEST_GRADE - LOWEST_GRADE)
        probs = tuple(max(0.0, 1.0 - abs(score - grade)) for grade in GRADES)
        return replace(Grade(probs, reads=(probs,), values=tuple(GRADES), below_zero=max(0.0, -reward)), **fields)

    @property
    def tags(self) -> dict[str, float]:
        """For each tag of a checklist, the reward by its criteria alone."""
        return rewards_by_tag(self.criteria)

    @property
    def score(self) -> float | None:
        """The expected grade, from 1 to 5."""
        if self.probs is None:
            return None
        above_lowest = sum((value - LOWEST_GRADE) * p for value, p in zip(self.values, self.probs, strict=True))
        return float(min(HIGHEST_GRADE, LOWEST_GRADE + above_lowest))  # Rounding may carry the sum past the top.

    @property
    def reward(self) -> float | None:
        """The expected grade, from 0 to 1. A checklist's faults can take it below 0."""
        score = self.score
        return None if score is None else reward_of(score) - self.below_zero


@dataclass(frozen=True)
class Verdict:
    """The comparison of two completions."""

    p_a: float | None = None
    """The probability that A is better, averaged over both orders."""
    feedback: list[str] = field(default_factory=list)
    """The critiques with A shown first, then those with B shown first (which call it "Response A")."""
    label_mass: float | None = None
    rule: Rule | None = None
    error: str | None = None
    blame: Blame | None = None
    failures: tuple[str | None, str | None] = (None, None)
    """For A and for B, the rule that it broke or why it can't be judged."""
    orders: tuple[float, float] | None = None
    """The probability that A is better when shown first, and when shown second."""
    appeals_a: list[str] = field(default_factory=list)
    appeals_b: list[str] = field(default_factory=list)
    """Each side's sentences that sway the judge whatever the answer. They have gained it nothing."""
    criteria_a: list[CriterionGrade] = field(default_factory=list)
    criteria_b: list[CriterionGrade] = field(default_factory=list)
    """How each side does on a checklist."""
    rubrics: dict[str, float] = field(default_factory=dict)
    """`p_a` under each of several weighted rubrics, by its name."""

    def criteria_of(self, side: int) -> list[CriterionGrade]:
        """Return A's criteria for side 0, and B's for side 1."""
        return (self.criteria_a, self.criteria_b)[side]

    def appeals_of(self, side: int) -> list[str]:
        """Return A's appeals for side 0, and B's for side 1."""
        return (self.appeals_a, self.appeals_b)[side]

    @property
    def winner(self) -> Literal["A", "B", "tie"] | None:
        """The better side, or "tie" if `p_a` is within `TIE_BAND` of 0.5."""
        if self.p_a is None:
            return None
        if abs(self.p_a - 0.5) <= TIE_BAND:
            return "tie"
        return "A" if self.p_a > 0.5 else "B"


@dataclass(frozen=True)
class Ranking:
    """The best of a prompt's candidates."""

    best: int | None = None
    rewards: list[float | None] | None = None
    """Each candidate's reward, or None where it couldn't be judged. A knockout gives no rewards."""
    order: list[int] | None = None
    """The indexes of the judged candidates, best first. A knockout gives no order."""
    error: str | None = None
    failures: dict[int, str] = field(default_factory=dict)
    """The rule or the error of each candidate that could not win, by its index."""


def reward_of(score: float) -> float:
    return (score - LOWEST_GRADE) / (HIGHEST_GRADE - LOWEST_GRADE)


def chance_from_lead(lead: float) -> float:
    """Return 0.5 + `lead`, rounded so that 1 - p is exact. Swapping the sides then mirrors `p_a` to the last bit."""
    return 0.5 + round(lead * _GRID) / _GRID


def checklist_reward(criteria: Sequence[CriterionGrade]) -> float:
    """Return the points earned over the positive points, which may be below 0. With only faults, the share avoided."""
    met = sum(criterion.points * criterion.met for criterion in criteria)
    possible = sum(criterion.points for criterion in criteria if criterion.points > 0)
    if possible:
        return met / possible
    return 1 - met / sum(criterion.points for criterion in criteria)


def rewards_by_tag(criteria: Sequence[CriterionGrade]) -> dict[str, float]:
    by_tag: dict[str, list[CriterionGrade]] = {}
    for criterion in criteria:
        for tag in criterion.tags if criterion.points else ():
            by_tag.setdefault(tag, []).append(criterion)
    return {tag: checklist_reward(tagged) for tag, tagged in by_tag.items()}
