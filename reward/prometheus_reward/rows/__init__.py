"""Checking what users pass in (conversations, rubrics, references), and turning it into tasks and answers."""

from prometheus_reward.rows.checklist import NEGATIVE_POINTS_HELP, Checklist, Criterion
from prometheus_reward.rows.column_map import COLUMN_HELP, TASK_COLUMNS, ColumnMap, path_of_rubric, unused_in_words
from prometheus_reward.rows.conversation import (
    ROLES,
    Conversation,
    TrlText,
    Turn,
    answer_from_messages,
    in_one_form,
    read_prompt,
    require_trainable,
)
from prometheus_reward.rows.json_text import at_path, decoded, is_deeper_than, normalized, parse_json
from prometheus_reward.rows.messages import (
    REASONING_KEYS,
    Message,
    Text,
    is_blank,
    is_chat,
    is_message,
    messages_of,
    require_unicode,
    template_options_of,
    text_of,
    tools_of,
)
from prometheus_reward.rows.reasoning import THINK, Markup, markup_at_start, markup_left_open, markup_of_template
from prometheus_reward.rows.rubric import STOCK_RUBRICS, Rubric, RubricLike
from prometheus_reward.rows.tasks import (
    AS_READ,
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
    task_cells,
    task_of_row,
    tasks_of,
)
from prometheus_reward.rows.weighting import (
    AnyRubric,
    RubricChoice,
    WeightedRubrics,
    lowest_reward,
    rubric_in_words,
    rubrics_in,
)
