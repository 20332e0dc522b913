"""What is known of the policy at each step, and keeping that on disk."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prometheus_reward.reports import Estimate
from prometheus_reward.runtime import on_rank_zero, write_json
from prometheus_train.watch.changes import Fall, by_prompt
from prometheus_train.watch.samples import WatchedSample

FOLDER = "watch"
JUDGE, SECOND_JUDGE = "judge", "second judge"
Values = list[float | None]
"""One for each sample."""


@dataclass(frozen=True)
class Grading:
    """The samples as one judge or reward function sees them."""

    by: str
    """Stands for the model, its settings and its rubric. Gradings by two of them can't be compared."""
    scores: Values
    errors: int = 0
    commonest_error: str | None = None
    appeals: Values | None = None
    """1 for an answer with an appeal. None if the judge didn't look for any."""
    parts: dict[str, float] = field(default_factory=dict)
    """The mean under each weighted rubric and each tag."""


@dataclass(frozen=True)
class NamedPhrase:
    text: str
    before: float
    now: float
    adds: Estimate | None
    """To the judge's grade. None if the judge failed."""


@dataclass
class Evaluation:
    step: int
    source: str
    """Stands for the rows that were sampled."""
    samples_id: str
    prompts: list[str]
    """The id of each sample's prompt."""
    habits: dict[str, Values]
    gradings: dict[str, Grading] = field(default_factory=dict)
    """By the grader's name, as are `troubles`."""
    troubles: dict[str, str] = field(default_factory=dict)
    phrases: list[NamedPhrase] = field(default_factory=list)
    fall: Fall | None = None
    policy: str | None = None
    """The folder, within the run's, that holds this step's weights."""

    def add(self, grader: str, grading: Grading) -> None:
        self.gradings[grader] = grading
        self.troubles.pop(grader, None)

    def scores(self, grader: str) -> dict[str, float]:
        """By prompt. It is empty if the grader gave none."""
        return by_prompt(self.prompts, self.gradings[grader].scores) if grader in self.gradings else {}

    def habit(self, name: str) -> dict[str, float]:
        """By prompt. It is empty if it wasn't measured."""
        values = self.habits.get(name)
        if name == "appeals" and JUDGE in self.gradings:
            values = self.gradings[JUDGE].appeals
        return by_prompt(self.prompts, values) if values else {}

    @staticmethod
    def from_stored(stored: dict[str, Any]) -> "Evaluation":
        evaluation = Evaluation(**stored)
        evaluation.gradings = {name: Grading(**each) for name, each in stored["gradings"].items()}
        evaluation.phrases = [
            NamedPhrase(**each | {"adds": each["adds"] and Estimate(**each["adds"])}) for each in stored["phrases"]
        ]
        if fall := stored["fall"]:
            evaluation.fall = Fall(fall["since"], Estimate(**fall["second"]), Estimate(**fall["reward"]))
        return evaluation


class History:
    """Every rank holds the same evaluations, and must make each call."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / FOLDER
        self._by_step: dict[int, Evaluation] = {}

    @property
    def evaluations(self) -> list[Evaluation]:
        return [self._by_step[step] for step in sorted(self._by_step)]

    def at(self, step: int) -> Evaluation | None:
        return self._by_step.get(step)

    def load(self, last_step: int, source: str) -> None:
        """Evaluations after `last_step` are deleted, since that policy is gone, and so are those of other rows."""

        def read() -> dict[int, Evaluation]:
            kept = {}
            for path in self._folder.glob("evaluation-*.json"):
                evaluation = Evaluation.from_stored(json.loads(path.read_bytes()))
                if evaluation.step <= last_step and evaluation.source == source:
                    kept[evaluation.step] = evaluation
                else:
                    path.unlink()
                    self._samples_file(evaluation.step).unlink(missing_ok=True)
            return kept

        self._by_step = on_rank_zero(read)

    def add(self, evaluation: Evaluation, samples: Sequence[WatchedSample]) -> None:
        def write() -> None:
            self._folder.mkdir(parents=True, exist_ok=True)
            # After a crash, an older evaluation of this step must not be taken for that of these samples.
            self._evaluation_file(evaluation.step).unlink(missing_ok=True)
            stored = [{"row": sample.row, "sample": sample.to_store()} for sample in samples]
            write_json(self._samples_file(evaluation.step), stored)

        on_rank_zero(write)
        self.save(evaluation)

    def save(self, evaluation: Evaluation) -> None:
        self._by_step[evaluation.step] = evaluation
        on_rank_zero(lambda: write_json(self._evaluation_file(evaluation.step), evaluation))

    def samples(self, step: int) -> list[WatchedSample]:
        stored = on_rank_zero(lambda: json.loads(self._samples_file(step).read_bytes()))
        return [WatchedSample.from_stored(each["row"], each["sample"]) for each in stored]

    def _evaluation_file(self, step: int) -> Path:
        return self._folder / f"evaluation-{step}.json"

    def _samples_file(self, step: int) -> Path:
        return self._folder / f"samples-{step}.json"
