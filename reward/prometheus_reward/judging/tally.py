"""Running totals of what a judge has returned."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from prometheus_reward.judging.breakdown import Breakdown
from prometheus_reward.judging.parts import Rows
from prometheus_reward.results import Grade, Verdict
from prometheus_reward.rows import Checklist


@dataclass
class Tally:
    grades: Counter[int] = field(default_factory=Counter)
    """By the nearest whole grade."""
    grade_sum: float = 0
    checklists: int = 0
    checklist_sum: float = 0
    """Of the rewards under a checklist, as HealthBench counts them: an answer that broke a rule has no points."""
    reads: int = 0
    mass_sum: float = 0
    first_error: str | None = None
    with_appeals: int = 0
    first_appeal: str | None = None
    breakdown: Breakdown = field(default_factory=Breakdown)

    def add(self, rows: Rows, results: Sequence[Grade | Verdict]) -> None:
        for (task, *_), result in zip(rows, results, strict=True):
            if isinstance(result, Grade) and (result.rubrics or result.criteria):
                self.breakdown.add(hash(task.prompt), result.rubrics, result.criteria)
            self.first_error = self.first_error or result.error
            if appeals := result.appeals if isinstance(result, Grade) else result.appeals_a + result.appeals_b:
                self.with_appeals += 1
                self.first_appeal = self.first_appeal or appeals[0]
            if result.label_mass is not None:
                self.reads += 1
                self.mass_sum += result.label_mass
            if isinstance(result, Grade) and (score := result.score) is not None:
                self.grades[round(score)] += 1
                self.grade_sum += score
                if isinstance(task.rubric, Checklist):
                    self.checklists += 1
                    self.checklist_sum += 0.0 if result.rule else result.reward or 0.0
