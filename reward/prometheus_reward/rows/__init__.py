"""What users bring (conversations, rubrics, references), checked and made into tasks and answers."""

from prometheus_reward.rows.conversation import Message, Text, answer_text, prompt_text
from prometheus_reward.rows.pairs import in_prompts_form, split_prompt
from prometheus_reward.rows.rubric import DEFAULT_RUBRIC, STOCK_RUBRICS, Rubric, RubricLike
from prometheus_reward.rows.tasks import (
    REFERENCE_COLUMNS,
    RUBRIC_COLUMNS,
    Group,
    MaybeAnswer,
    MaybeTask,
    References,
    Rubrics,
    Task,
    answer_of,
    answers_of,
    column,
    task_of_row,
    tasks_of,
)
from prometheus_reward.rows.weighting import WeightedRubrics

__all__ = [
    "DEFAULT_RUBRIC",
    "REFERENCE_COLUMNS",
    "RUBRIC_COLUMNS",
    "STOCK_RUBRICS",
    "Group",
    "MaybeAnswer",
    "MaybeTask",
    "Message",
    "References",
    "Rubric",
    "RubricLike",
    "Rubrics",
    "Task",
    "Text",
    "WeightedRubrics",
    "answer_of",
    "answer_text",
    "answers_of",
    "column",
    "in_prompts_form",
    "prompt_text",
    "split_prompt",
    "task_of_row",
    "tasks_of",
]
