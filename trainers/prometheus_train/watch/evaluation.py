"""An evaluation holds what was measured of the policy at one step. The history keeps a run's evaluations on disk."""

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
"""A value for each sample, or None where a sample has none."""


@dataclass(frozen=True)
class Grading:
    """The scores that one judge or reward function gave to an evaluation's samples."""

    by: str
    """An id of the model, its settings and its rubric. Gradings with different ids can't be compared."""
    scores: Values
    errors: int = 0
    commonest_error: str | None = None
    appeals: Values | None = None
    """For each sample, 1 if it has an appeal and else 0. None if the judge didn't look for appeals."""
    parts: dict[str, float] = field(default_factory=dict)
    """The mean under each weighted rubric and each tag."""


@dataclass(frozen=True)
class NamedPhrase:
    """A spreading phrase, with the shares of answers that had it at the start and that have it at this step."""

    text: str
    before: float
    now: float
    adds: Estimate | None
    """What the phrase adds to the judge's grade. None if the judge failed."""


@dataclass
class Evaluation:
    step: int
    source: str
    """An id of the rows that were sampled."""
    samples_id: str
    prompts: list[str]
    """The id of each sample's prompt."""
    habits: dict[str, Values]
    gradings: dict[str, Grading] = field(default_factory=dict)
    """The gradings by the grader's name. `troubles` holds the error of each grader that failed."""
    troubles: dict[str, str] = field(default_factory=dict)
    phrases: list[NamedPhrase] = field(default_factory=list)
    fall: Fall | None = None
    policy: str | None = None
    """The folder, within the run's, that holds this step's weights."""

    def add(self, grader: str, grading: Grading) -> None:
        self.gradings[grader] = grading
        self.troubles.pop(grader, None)

    def scores(self, grader: str) -> dict[str, float]:
        """Return the grader's mean score for each prompt, or nothing if the grader gave no scores."""
        return by_prompt(self.prompts, self.gradings[grader].scores) if grader in self.gradings else {}

    def habit(self, name: str) -> dict[str, float]:
        """Return each prompt's mean length, repetition or appeals, or nothing if that wasn't measured."""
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
    """A run's evaluations and their samples, kept on disk. Every rank holds the same ones, and must make each call."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / FOLDER
        self._by_step: dict[int, Evaluation] = {}

    @property
    def evaluations(self) -> list[Evaluation]:
        return [self._by_step[step] for step in sorted(self._by_step)]

    def at(self, step: int) -> Evaluation | None:
        return self._by_step.get(step)

    def load(self, last_step: int, source: str) -> None:
        """Load the stored evaluations. Delete those of other rows, and any after `last_step`, whose policy is gone."""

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
