"""What is known of the policy at one step."""

from dataclasses import dataclass, field
from typing import Any

from prometheus_reward.reports import Estimate
from prometheus_train.watch.changes import by_prompt
from prometheus_train.watch.divergence import Fall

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
