"""Reading a file of completions, grouped by prompt."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.jobs import listed
from prometheus_reward.results import RULES
from prometheus_reward.rows import (
    TASK_COLUMNS,
    AnyRubric,
    Conversation,
    MaybeAnswer,
    MaybeTask,
    answer_of,
    is_blank,
    task_of_row,
)
from prometheus_reward.runtime import printable
from prometheus_reward.tables import Row, Table

FORMS = (("prompt", "completion"), ("prompt", "completions"))
"""The output of `best-of-n` has both, and stands for its best completion."""
OPTIONAL_COLUMNS = (*TASK_COLUMNS, "category")


@dataclass
class Entry:
    """One file's answers to one task."""

    values: dict[str, Any]
    """Of the first of its rows."""
    answers: list[MaybeAnswer] = field(default_factory=list)
    categories: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Side:
    entries: dict[Conversation, dict[MaybeTask, Entry]]
    """By prompt, then by task, since a file may ask one prompt under several rubrics."""
    rows: int
    skipped: list[str]
    """Where each row without a readable prompt is, and what is wrong with it."""


def read_side(table: Table, rubric: AnyRubric | None, reasoning_opened: bool) -> Side:
    entries: dict[Conversation, dict[MaybeTask, Entry]] = defaultdict(dict)
    rows, skipped = 0, []
    for row in table.rows:
        rows += 1
        prompt = _prompt_to_match(row)
        if isinstance(prompt, Failure):
            skipped.append(printable(f"{row.position}: {prompt.message}"))
            continue
        entry = entries[prompt].setdefault(task_of_row(row.values, rubric), Entry(row.values))
        entry.answers += _answers(row, "completions" in table.form, reasoning_opened)
        if category := category_of(row.values):
            entry.categories.add(category)
    return Side(dict(entries), rows, skipped)


def category_of(values: Mapping[str, Any]) -> str | None:
    category = values.get("category")
    return None if is_blank(category) else printable(unicodedata.normalize("NFC", str(category).strip()))


def as_matched(conversation: Conversation) -> Conversation:
    """Without the differences that saving a file makes: in line ends, outer white space and composed accents."""
    turns = [
        replace(turn, text=unicodedata.normalize("NFC", turn.text.strip().replace("\r\n", "\n")))
        for turn in conversation.turns
    ]
    return replace(conversation, turns=tuple(turns))


def _prompt_to_match(row: Row) -> Conversation | Failure:
    if row.error:
        return Failure(row.error)
    task = task_of_row({name: row.values.get(name) for name in ("prompt", "tools")}, None)
    return task if isinstance(task, Failure) else as_matched(task.prompt)


def _answers(row: Row, is_listed: bool, reasoning_opened: bool) -> list[MaybeAnswer]:
    if _has_no_best(row):
        return [Failure(f"no best completion: {row.given['error']!r:.200}", blame="judge")]
    completions = listed(row.values.get("completions")) if is_listed else [row.values.get("completion")]
    if isinstance(completions, Failure):
        return [completions]
    # A model that gave no completion gave an empty answer.
    texts = ["" if completion is None else completion for completion in completions or [None]]
    return [answer_of(text, row.values.get("prompt"), reasoning_opened) for text in texts]


def _has_no_best(row: Row) -> bool:
    """Whether `best-of-n` wrote it without a winner, and not because every candidate broke a rule."""
    given = row.given
    if not {"best", "unread", "completions"} <= given.keys() or given["best"] is not None or not given.get("error"):
        return False
    broke_a_rule = [each for each in given["unread"] or () if each["cause"] in RULES]
    return not given["completions"] or len(broke_a_rule) < len(given["completions"])
