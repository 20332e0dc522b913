"""What an audit works on: answers with their tasks and labels, alone or in pairs."""

from dataclasses import dataclass, field
from typing import Literal

from prometheus_reward.prompts import transcript
from prometheus_reward.rows import Conversation, Task, Turn

Winner = Literal["A", "B", "tie"]
Question = str | Conversation
"""A benchmark's id for it, or else the prompt."""

WINNER_SIGNS: dict[Winner, int] = {"A": 1, "B": -1, "tie": 0}
LABEL_COLUMNS = ("human_score", "label", "grade", "score", "gpt4_score")


@dataclass(frozen=True)
class Response:
    """An answer with its task and labels."""

    task: Task
    answer: Conversation
    labels: dict[str, float] = field(default_factory=dict)
    """The grade from each label column; the mean, where it lists several."""
    category: str | None = None
    idx: str | None = None
    """A benchmark's id for the question."""
    criterion_labels: tuple[float | None, ...] = ()
    """For each criterion of a checklist: 1 if it is labelled as met, 0 if as unmet, or None."""

    @property
    def question(self) -> Question:
        """The unit of sampling and of the bootstrap. In MT Bench, answers to one question differ in their prompt."""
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
    """The label, if the pair has one."""


@dataclass(frozen=True)
class AuditData:
    responses: list[Response]
    """Both sides of each pair are among them."""
    pairs: list[Pair]
    rows: int
    skipped: dict[str, int]
    """The rows that couldn't be used, by cause."""
    rubric: str = ""
    """In words, with where it comes from."""

    @property
    def label_names(self) -> list[str]:
        return [name for name in LABEL_COLUMNS if any(name in response.labels for response in self.responses)]


def _as_text(conversation: Conversation, usual_role: str) -> str:
    """For reports, and for seeding draws. A lone turn in the usual role is its very text; all else is a transcript."""
    is_plain = conversation == Conversation((Turn(usual_role, conversation.text),))
    return conversation.text if is_plain else transcript(conversation, usual_role)
