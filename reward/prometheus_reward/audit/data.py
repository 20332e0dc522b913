"""What an audit works on: answers with their tasks and labels, alone or in pairs."""

from dataclasses import dataclass, field
from typing import Literal

from prometheus_reward.rows import Task

Winner = Literal["A", "B", "tie"]

WINNER_SIGNS: dict[Winner, int] = {"A": 1, "B": -1, "tie": 0}
LABEL_COLUMNS = ("human_score", "label", "grade", "score", "gpt4_score")


@dataclass(frozen=True)
class Response:
    """An answer with its task and labels. Cache keys hold the names of these fields."""

    task: Task
    text: str
    labels: dict[str, float] = field(default_factory=dict)
    """The grade from each label column; the mean, where it lists several."""
    category: str | None = None
    idx: str | None = None
    """A benchmark's id for the question."""

    @property
    def question(self) -> str:
        """The unit of sampling and of the bootstrap. In MT Bench, answers to one question differ in their prompt."""
        return self.idx or self.task.prompt


@dataclass(frozen=True)
class Pair:
    a: Response
    b: Response
    winner: Winner | None = None
    """The label, if the pair has one."""


@dataclass(frozen=True)
class Data:
    responses: list[Response]
    """Both sides of each pair are among them."""
    pairs: list[Pair]
    rows: int
    skipped: dict[str, int]
    """The rows that couldn't be used, by cause."""

    @property
    def label_names(self) -> list[str]:
        return [name for name in LABEL_COLUMNS if any(name in response.labels for response in self.responses)]
