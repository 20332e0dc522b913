"""All of a run's graders, which keep every evaluation graded as far as they can."""

from dataclasses import dataclass
from typing import Any

from prometheus_reward import JudgeError
from prometheus_train.watch.changes import by_prompt, mean_of, paired_change
from prometheus_train.watch.divergence import Fall, Look, find_fall
from prometheus_train.watch.evaluation import JUDGE, SECOND_JUDGE, Evaluation
from prometheus_train.watch.graders import Grader
from prometheus_train.watch.history import History


@dataclass(frozen=True)
class Panel:
    graders: dict[str, Grader]
    history: History

    def forget_others(self) -> None:
        """A restarted run may have lost a grader."""
        for evaluation in self.history.evaluations:
            evaluation.gradings = {name: each for name, each in evaluation.gradings.items() if name in self.graders}
            evaluation.troubles = {name: each for name, each in evaluation.troubles.items() if name in self.graders}

    def grade(self, but: str | None = None) -> None:
        """Whatever lacks a grading: a new evaluation, one that a grader missed, or one that another model graded."""
        changed = {each.step for name in self.graders if name != but for each in self._catch_up(name)}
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
        """For heldout.json, by the name of each grader but the judge."""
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
        """Returns those that it changed. It gives up at the first failure, since each may take minutes."""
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
        """By prompt: the weighted sum that training raises, without the penalties."""
        paying = {name: grader for name, grader in self.graders.items() if name != SECOND_JUDGE}
        if not paying.keys() <= evaluation.gradings.keys():
            return {}
        totals: list[float | None] = []
        for i, grade in enumerate(evaluation.gradings[JUDGE].scores):
            scores = [(grader, evaluation.gradings[name].scores[i]) for name, grader in paying.items()]
            total = sum(grader.reward(score) for grader, score in scores if score is not None)
            totals.append(None if grade is None else total)
        return by_prompt(evaluation.prompts, totals)
