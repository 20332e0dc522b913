"""Mean results for each weighted rubric, tag and criterion, so that one can't fall unseen behind the others."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from prometheus_reward.results import CriterionGrade, rewards_by_tag

# Where each row brings criteria of its own, a job has millions. Those that rows share come among the first.
_MAX_NAMES = 10_000


@dataclass
class _Mean:
    first_prompt: Hashable
    is_shared: bool = False
    """By two prompts or more."""
    total: float = 0
    count: int = 0


@dataclass
class Breakdown:
    _means: dict[str, dict[str, _Mean]] = field(default_factory=lambda: {"rubrics": {}, "tags": {}, "criteria": {}})

    def add(self, prompt: Hashable, rubrics: Mapping[str, float], criteria: Iterable[CriterionGrade]) -> None:
        """One completion's results. `prompt` is whatever tells its prompt from the others."""
        criteria = list(criteria)
        self._add("rubrics", prompt, rubrics.items())
        self._add("tags", prompt, rewards_by_tag(criteria).items())
        self._add("criteria", prompt, ((criterion.text, criterion.met) for criterion in criteria))

    def means(self, every_criterion: bool = False) -> dict[str, dict[str, float]]:
        """By name, under "rubrics", "tags" and "criteria". By default, only the criteria that prompts share."""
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
