"""Running totals of a judge's results for a job's summary, overall and for each weighted rubric, tag and criterion."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_reward.judging.composite import Rows
from prometheus_reward.results import CriterionGrade, Grade, Verdict, rewards_by_tag
from prometheus_reward.rows import Checklist

# If each row has its own criteria, a job has millions of them. Those that rows share appear early, so few are kept.
_MAX_NAMES = 10_000


@dataclass
class _Mean:
    first_prompt: Hashable
    is_shared: bool = False
    """Whether at least two prompts have added to this mean."""
    total: float = 0
    count: int = 0


@dataclass
class Breakdown:
    """The running mean of each weighted rubric, tag and criterion."""

    _means: dict[str, dict[str, _Mean]] = field(default_factory=lambda: {"rubrics": {}, "tags": {}, "criteria": {}})

    def add(self, prompt: Hashable, rubrics: Mapping[str, float], criteria: Iterable[CriterionGrade]) -> None:
        """Add one completion's results. `prompt` is any value that tells its prompt from the others."""
        criteria = list(criteria)
        self._add("rubrics", prompt, rubrics.items())
        self._add("tags", prompt, rewards_by_tag(criteria).items())
        self._add("criteria", prompt, ((criterion.text, criterion.met) for criterion in criteria))

    def means(self, every_criterion: bool = False) -> dict[str, dict[str, float]]:
        """Return the means by kind and name. By default, a criterion that only one prompt has is left out."""
        return {
            kind: {
                name: mean.total / mean.count
                for name, mean in by_name.items()
                if kind != "criteria" or mean.is_shared or every_criterion
            }
            for kind, by_name in self._means.items()
        }

    def _add(self, kind: str, prompt: Hashable, values: Iterable[tuple[str, float]]) -> None:
        by_name = self._means[kind]
        for name, value in values:
            if name not in by_name and len(by_name) < _MAX_NAMES:
                by_name[name] = _Mean(prompt)
            if mean := by_name.get(name):
                mean.is_shared |= prompt != mean.first_prompt
                mean.total += value
                mean.count += 1


@dataclass
class Tally:
    """Counts and sums over all the grades and verdicts that a judge has returned."""

    grades: Counter[int] = field(default_factory=Counter)
    """How many scores round to each whole grade."""
    grade_sum: float = 0
    checklists: int = 0
    checklist_sum: float = 0
    """The sum of the rewards under a checklist. As in HealthBench, an answer that broke a rule has no points."""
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
