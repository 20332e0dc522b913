"""What scores an evaluation's samples: a judge with its rubric, or a reward function. The ranks share the work."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_reward import Grade, InputError, Judge, JudgeError
from prometheus_reward.backends import source_of
from prometheus_reward.judging import Breakdown, ConnectedJudge, connect
from prometheus_reward.results import reward_of
from prometheus_reward.rows import AnyRubric, rubric_in_words
from prometheus_reward.runtime import Ranks, loop
from prometheus_reward.versus import counted_score
from prometheus_train.watch.evaluation import Grading, Values
from prometheus_train.watch.samples import Sample, id_of


@dataclass(frozen=True)
class JudgeGrader:
    judge: Judge
    rubric: AnyRubric | None
    weight: float = 0.0
    """In the reward."""
    other_settings: Mapping[str, Any] = field(default_factory=dict)
    """With which to ask the model that `judge` has loaded."""

    @functools.cached_property
    def connected(self) -> ConnectedJudge:
        judge = connect(self.judge)
        return judge.with_settings(**self.other_settings) if self.other_settings else judge

    @property
    def in_words(self) -> str:
        source = source_of(self.judge)
        return f"{source.model or ', '.join(source.urls)}, by: {rubric_in_words(self.rubric)}"

    def identity(self) -> str:
        return _from_all_ranks(lambda: [id_of([self.connected.model, self.connected.settings, self.rubric])])[0]

    def grades(self, samples: Sequence[Sample]) -> list[Grade]:
        rows = [(sample.task(self.rubric), sample.answer) for sample in Ranks().share(list(samples))]
        return _from_all_ranks(lambda: loop.run(self.connected.grade(rows)))

    def grading(self, samples: Sequence[Sample]) -> Grading:
        """It raises if most samples fail. They would count as the lowest grade, which would look like a fall."""
        grading = self.grading_from(self.grades(samples))
        if grading.errors > len(samples) / 2:
            raise JudgeError(f"{grading.errors} of {len(samples)} completions failed: {grading.commonest_error}")
        return grading

    def grading_from(self, grades: Sequence[Grade]) -> Grading:
        errors = Counter(grade.error for grade in grades if grade.error)
        finds_appeals = all(Ranks().gather([self.connected.finds_appeals]))
        return Grading(
            self.identity(),
            scores=[counted_score(grade) for grade in grades],
            errors=errors.total(),
            commonest_error=max(errors, key=errors.__getitem__, default=None),
            appeals=[float(bool(grade.appeals)) for grade in grades] if finds_appeals else None,
            parts=_parts(grades),
        )

    def reward(self, score: float) -> float:
        return self.weight * reward_of(score)


@dataclass(frozen=True)
class FunctionGrader:
    name: str
    path: str
    call: Callable[[list[Sample]], Values]
    weight: float

    def identity(self) -> str:
        return self.path

    def grading(self, samples: Sequence[Sample]) -> Grading:
        own = Ranks().share(list(samples))

        def own_values() -> Values:
            values = zip(own, self.call(own) if own else [], strict=True)
            return [None if value is None or math.isnan(value) else float(value) for _, value in values]

        return Grading(self.path, _from_all_ranks(own_values))

    def reward(self, score: float) -> float:
        return self.weight * score


Grader = JudgeGrader | FunctionGrader


def _parts(grades: Sequence[Grade]) -> dict[str, float]:
    breakdown = Breakdown()
    for grade in grades:
        breakdown.add(None, grade.rubrics, grade.criteria)
    means = breakdown.means()
    return {f"{kind} {name}": mean for kind in ("rubric", "tag") for name, mean in means[f"{kind}s"].items()}


def _from_all_ranks[T](work: Callable[[], list[T]]) -> list[T]:
    """Whatever goes wrong on one rank, such as running out of memory, is a `JudgeError` on all."""

    def guarded() -> list[T]:
        try:
            return work()
        except (JudgeError, InputError) as error:
            raise JudgeError(str(error)) from error
        except Exception as error:
            raise JudgeError(f"{type(error).__name__}: {error}") from error

    return Ranks().gather_from(guarded)
