"""What users bring (conversations, rubrics, references), checked and made into tasks and answers."""

from prometheus_reward.rows.conversation import ROLES, Conversation, Turn, answer_from_messages, read_prompt
from prometheus_reward.rows.messages import REASONING_KEYS, Message, Text, template_options_of, text_of, tools_of
from prometheus_reward.rows.pairs import split_prompt
from prometheus_reward.rows.reasoning import Markup, markup_left_open, markup_of_template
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
    Tools,
    answer_of,
    baseline_of,
    checked,
    column,
    task_of_row,
    tasks_of,
)
from prometheus_reward.rows.trl_form import TrlText, in_one_form
from prometheus_reward.rows.weighting import WeightedRubrics

__all__ = [
    "DEFAULT_RUBRIC",
    "REASONING_KEYS",
    "REFERENCE_COLUMNS",
    "ROLES",
    "RUBRIC_COLUMNS",
    "STOCK_RUBRICS",
    "Conversation",
    "Group",
    "Markup",
    "MaybeAnswer",
    "MaybeTask",
    "Message",
    "References",
    "Rubric",
    "RubricLike",
    "Rubrics",
    "Task",
    "Text",
    "Tools",
    "TrlText",
    "Turn",
    "WeightedRubrics",
    "answer_from_messages",
    "answer_of",
    "baseline_of",
    "checked",
    "column",
    "in_one_form",
    "markup_left_open",
    "markup_of_template",
    "read_prompt",
    "split_prompt",
    "task_of_row",
    "tasks_of",
    "template_options_of",
    "text_of",
    "tools_of",
]
