"""What an audit works on: answers with their tasks and labels, alone or in pairs."""

from dataclasses import dataclass, field
from typing import Literal

from prometheus_reward.prompts import transcript
from prometheus_reward.rows import Conversation, Task, Turn

Winner = Literal["A", "B", "tie"]
Question = str | Conversation
"""The benchmark's id for a question, or the prompt if there is no id."""

WINNER_SIGNS: dict[Winner, int] = {"A": 1, "B": -1, "tie": 0}
LABEL_COLUMNS = ("human_score", "label", "grade", "score", "gpt4_score")


@dataclass(frozen=True)
class Response:
    """An answer with its task and labels."""

    task: Task
    answer: Conversation
    labels: dict[str, float] = field(default_factory=dict)
    """The grade in each label column. If a cell lists several grades, this is their mean."""
    category: str | None = None
    idx: str | None = None
    """A benchmark's id for the question."""
    criterion_labels: tuple[float | None, ...] = ()
    """For each criterion of a checklist: 1 if it is labelled as met, 0 if as unmet, or None."""

    @property
    def question(self) -> Question:
        """Return the unit of sampling and of the bootstrap. In MT Bench, one question has several prompts."""
        return self.idx or self.task.prompt

    @property
    def question_text(self) -> str:
        return self.idx or self.prompt_text

    @property
    def prompt_text(self) -> str:
        return _as_text(self.task.prompt, "user")

    @property
    def answer_text(self) -> str:
        return _as_text(self.answer, "assistant")

    @property
    def reference_text(self) -> str | None:
        return _as_text(self.task.reference, "assistant") if self.task.reference else None


@dataclass(frozen=True)
class Pair:
    a: Response
    b: Response
    winner: Winner | None = None
    """The labelled winner, if the pair has a label."""


@dataclass(frozen=True)
class AuditData:
    responses: list[Response]
    """All responses, including both sides of each pair."""
    pairs: list[Pair]
    rows: int
    skipped: dict[str, int]
    """The number of rows that couldn't be used, by cause."""
    rubric: str = ""
    """A description of the rubric and of where it comes from."""

    @property
    def label_names(self) -> list[str]:
        return [name for name in LABEL_COLUMNS if any(name in response.labels for response in self.responses)]


def _as_text(conversation: Conversation, usual_role: str) -> str:
    """Return the text for reports and for seeds: a lone turn in the usual role as it is, and else a transcript."""
    is_plain = conversation == Conversation((Turn(usual_role, conversation.text),))
    return conversation.text if is_plain else transcript(conversation, usual_role)
