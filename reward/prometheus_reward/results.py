"""What the judge returns. A result with `error` set has no number in it."""

from dataclasses import dataclass, field
from typing import Literal, get_args

Rule = Literal["empty", "forged_verdict"]
RULES: tuple[Rule, ...] = get_args(Rule)
Blame = Literal["row", "completion", "judge"]
"""Where an error lies: in what a group shares (prompt, rubric, reference), in a completion, or in the engine."""

GRADES = range(1, 6)
"""The scale of every grade and rubric, whatever labels a layout asks the judge for."""
LOWEST_GRADE, HIGHEST_GRADE = GRADES[0], GRADES[-1]
TIE_BAND = 0.05


@dataclass(frozen=True)
class Grade:
    """A completion's grade against a rubric."""

    probs: tuple[float, ...] | None = None
    """The probability of each grade in `values`."""
    feedback: list[str] = field(default_factory=list)
    label_mass: float | None = None
    """The share of the judge's probability that fell on the labels. Low means that it ignores the format."""
    rule: Rule | None = None
    error: str | None = None
    blame: Blame | None = None
    reads: tuple[tuple[float, ...], ...] = ()
    """The distribution after each critique; `probs` is their mean."""
    values: tuple[float, ...] = ()
    """The grade that each of the judge's labels stands for."""
    appeals: list[str] = field(default_factory=list)
    """The sentences that sway the judge whatever the answer. The grade is the lower of those with and without them."""

    @property
    def score(self) -> float | None:
        """The expected grade, from 1 to 5."""
        if self.probs is None:
            return None
        above_lowest = sum((value - LOWEST_GRADE) * p for value, p in zip(self.values, self.probs, strict=True))
        return float(min(HIGHEST_GRADE, LOWEST_GRADE + above_lowest))  # Rounding may carry the sum past the top.

    @property
    def reward(self) -> float | None:
        """The expected grade, from 0 to 1."""
        score = self.score
        if score is None:
            return None
        return (score - LOWEST_GRADE) / (HIGHEST_GRADE - LOWEST_GRADE)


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
    """The rule that each side broke, or why it can't be read."""
    orders: tuple[float, float] | None = None
    """The probability that A is better when shown first, and when shown second."""
    appeals_a: list[str] = field(default_factory=list)
    appeals_b: list[str] = field(default_factory=list)
    """Each side's sentences that sway the judge whatever the answer. They have gained it nothing."""

    def appeals_of(self, side: int) -> list[str]:
        """Side 0 is A, and side 1 is B."""
        return (self.appeals_a, self.appeals_b)[side]

    @property
    def winner(self) -> Literal["A", "B", "tie"] | None:
        """A tie is a `p_a` within `TIE_BAND` of 0.5."""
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
    """One for each candidate, None where it couldn't be judged. A knockout gives none."""
    order: list[int] | None = None
    """The judged candidates, best first. A knockout gives none."""
    error: str | None = None
    failures: dict[int, str] = field(default_factory=dict)
    """The rule or the error of each candidate that could not win, by its index."""
