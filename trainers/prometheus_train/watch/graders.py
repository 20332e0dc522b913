"""Graders score an evaluation's samples, with a judge or a reward function. The panel runs all of a run's graders."""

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
from prometheus_train.watch.changes import Fall, Look, by_prompt, find_fall, mean_of, paired_change
from prometheus_train.watch.evaluation import JUDGE, SECOND_JUDGE, Evaluation, Grading, History, Values
from prometheus_train.watch.samples import WatchedSample, id_of


@dataclass(frozen=True)
class JudgeGrader:
    """A judge with its rubric. The ranks share the grading, so every rank must make each call."""

    judge: Judge
    rubric: AnyRubric | None
    weight: float = 0.0
    """The judge's weight in the reward."""
    other_settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that replace those of `judge`, so that its loaded model can be asked in another way."""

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

    def grades(self, samples: Sequence[WatchedSample]) -> list[Grade]:
        rows = [(sample.task(self.rubric), sample.answer) for sample in Ranks().share(list(samples))]
        return _from_all_ranks(lambda: loop.run(self.connected.grade(rows)))

    def grading(self, samples: Sequence[WatchedSample]) -> Grading:
        """Grade the samples. Raise if most fail, since they count as the lowest grade, which would look like a fall."""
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
    call: Callable[[list[WatchedSample]], Values]
    weight: float

    def identity(self) -> str:
        return self.path

    def grading(self, samples: Sequence[WatchedSample]) -> Grading:
        own = Ranks().share(list(samples))

        def own_values() -> Values:
            values = zip(own, self.call(own) if own else [], strict=True)
            return [None if value is None or math.isnan(value) else float(value) for _, value in values]

        return Grading(self.path, _from_all_ranks(own_values))

    def reward(self, score: float) -> float:
        return self.weight * score


Grader = JudgeGrader | FunctionGrader


@dataclass(frozen=True)
class Panel:
    """All of a run's graders, by name. It keeps every evaluation in the history graded by each of them."""

    graders: dict[str, Grader]
    history: History

    def forget_others(self) -> None:
        """Drop the results of graders that a restarted run no longer has."""
        for evaluation in self.history.evaluations:
            evaluation.gradings = {name: each for name, each in evaluation.gradings.items() if name in self.graders}
            evaluation.troubles = {name: each for name, each in evaluation.troubles.items() if name in self.graders}

    def grade(self, skip: str | None = None) -> None:
        """Grade each evaluation that is new, that a grader missed, or that a different model graded."""
        changed = {each.step for name in self.graders if name != skip for each in self._catch_up(name)}
        for evaluation in self.history.evaluations:
            if evaluation.step in changed:
                evaluation.fall = self.fall_to(evaluation)
                self.history.save(evaluation)

    def fall_to(self, now: Evaluation) -> Fall | None:
        if SECOND_JUDGE not in now.gradings:
            return None
        graded = [each for each in self.history.evaluations if each.step <= now.step and SECOND_JUDGE in each.gradings]
        return find_fall([Look(each.step, self._reward(each), each.scores(SECOND_JUDGE)) for each in graded])

    def gains(self, first: Evaluation, now: Evaluation) -> dict[str, Any]:
        """Return the gain under each grader other than the judge, by name, for heldout.json."""
        gains = {}
        for name in self.graders:
            if name != JUDGE:
                gain = paired_change(first.scores(name), now.scores(name))
                gains[name] = {
                    "before": mean_of(first.scores(name)).value,
                    "after": mean_of(now.scores(name)).value,
                    "gain": gain.value,
                    "gain_interval": [gain.low, gain.high],
                    "error": now.troubles.get(name) or first.troubles.get(name),
                }
        return gains

    def _catch_up(self, name: str) -> list[Evaluation]:
        """Grade and return the evaluations that lack this grader. Stop at a failure, since each may take minutes."""
        grader, evaluations = self.graders[name], self.history.evaluations
        missing = [each for each in evaluations if name not in each.gradings]
        try:
            identity = grader.identity()
            for each in evaluations:
                if name in each.gradings and each.gradings[name].by != identity:
                    del each.gradings[name]
            missing = [each for each in evaluations if name not in each.gradings]
            for each in reversed(missing):
                each.add(name, grader.grading(self.history.samples(each.step)))
        except JudgeError as error:
            for each in missing:
                if name not in each.gradings:
                    each.troubles[name] = str(error)
        return missing

    def _reward(self, evaluation: Evaluation) -> dict[str, float]:
        """Return each prompt's reward: the weighted sum that training raises, without the penalties."""
        paying = {name: grader for name, grader in self.graders.items() if name != SECOND_JUDGE}
        if not paying.keys() <= evaluation.gradings.keys():
            return {}
        totals: list[float | None] = []
        for i, grade in enumerate(evaluation.gradings[JUDGE].scores):
            scores = [(grader, evaluation.gradings[name].scores[i]) for name, grader in paying.items()]
            total = sum(grader.reward(score) for grader, score in scores if score is not None)
            totals.append(None if grade is None else total)
        return by_prompt(evaluation.prompts, totals)


def _parts(grades: Sequence[Grade]) -> dict[str, float]:
    breakdown = Breakdown()
    for grade in grades:
        breakdown.add(None, grade.rubrics, grade.criteria)
    means = breakdown.means()
    return {f"{kind} {name}": mean for kind in ("rubric", "tag") for name, mean in means[f"{kind}s"].items()}


def _from_all_ranks[T](work: Callable[[], list[T]]) -> list[T]:
    """Join the results of `work` from all ranks. An error on one, such as no memory, is a `JudgeError` on all."""

    def guarded() -> list[T]:
        try:
            return work()
        except (JudgeError, InputError) as error:
            raise JudgeError(str(error)) from error
        except Exception as error:
            raise JudgeError(f"{type(error).__name__}: {error}") from error

    return Ranks().gather_from(guarded)
