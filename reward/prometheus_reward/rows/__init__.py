"""What users bring (conversations, rubrics, references), checked and made into tasks and answers."""

from prometheus_reward.rows.conversation import Message, Text, answer_text, prompt_text
from prometheus_reward.rows.rubric import DEFAULT_RUBRIC, STOCK_RUBRICS, Rubric, RubricLike
from prometheus_reward.rows.tasks import (
    REFERENCE_COLUMNS,
    RUBRIC_COLUMNS,
    References,
    Rubrics,
    Task,
    answer_of,
    column,
    task_of_row,
    tasks_of,
)

__all__ = [
    "DEFAULT_RUBRIC",
    "REFERENCE_COLUMNS",
    "RUBRIC_COLUMNS",
    "STOCK_RUBRICS",
    "Message",
    "References",
    "Rubric",
    "RubricLike",
    "Rubrics",
    "Task",
    "Text",
    "answer_of",
    "answer_text",
    "column",
    "prompt_text",
    "task_of_row",
    "tasks_of",
]
