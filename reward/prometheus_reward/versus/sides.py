"""Reading two files of completions, and matching their answers by prompt. The order of the rows doesn't matter."""

import math
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.jobs import listed
from prometheus_reward.results import RULES
from prometheus_reward.rows import (
    REFERENCE_COLUMNS,
    RUBRIC_COLUMNS,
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
from prometheus_reward.versus.matchups import Matchup

FORMS = (("prompt", "completion"), ("prompt", "completions"))
"""The columns that a file may have. The output of `best-of-n` fits both, and is read as its best completion."""
OPTIONAL_COLUMNS = (*TASK_COLUMNS, "category")

_MOST_PAIRS_TO_BALANCE = 64
_RUBRICS_DIFFER = Failure("different rubrics: the files disagree on this prompt's; choose one with --rubric")
_REFERENCES_DIFFER = Failure(
    "different references: the files disagree on this prompt's; ignore one file's, as with --column-b reference="
)


@dataclass
class Entry:
    """One file's answers to one task."""

    values: dict[str, Any]
    """The values of the first row with this task."""
    answers: list[MaybeAnswer] = field(default_factory=list)
    categories: set[str] = field(default_factory=set)


Entries = dict[MaybeTask, Entry]


@dataclass(frozen=True)
class Side:
    """The contents of one file of completions."""

    entries: dict[Conversation, Entries]
    """The entries by prompt, then by task, since a file may ask one prompt under several rubrics."""
    rows: int
    skipped: list[str]
    """Where each row without a readable prompt is, and what is wrong with it."""


def read_side(table: Table, rubric: AnyRubric | None, reasoning_opened: bool) -> Side:
    entries: dict[Conversation, Entries] = defaultdict(dict)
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


def matchups_of(a: Side, b: Side, rubric: AnyRubric | None) -> list[Matchup]:
    """Return the matchups for the prompts that both sides have."""
    matchups = []
    for prompt in sorted(a.entries.keys() & b.entries.keys(), key=repr):
        for task, of_a, of_b in _opponents(a.entries[prompt], b.entries[prompt], rubric):
            category = " / ".join(sorted(of_a.categories | of_b.categories)) or None
            given = of_a.values["prompt"]
            matchups += [Matchup(task, *answers, category, given) for answers in _pairs(of_a.answers, of_b.answers)]
    return matchups


def category_of(values: Mapping[str, Any]) -> str | None:
    category = values.get("category")
    return None if is_blank(category) else printable(unicodedata.normalize("NFC", str(category).strip()))


def _normalized(conversation: Conversation) -> Conversation:
    """Remove the differences that saving a file can make: line ends, outer white space and composed accents."""
    turns = [
        replace(turn, text=unicodedata.normalize("NFC", turn.text.strip().replace("\r\n", "\n")))
        for turn in conversation.turns
    ]
    return replace(conversation, turns=tuple(turns))


def _prompt_to_match(row: Row) -> Conversation | Failure:
    if row.error:
        return Failure(row.error)
    task = task_of_row({name: row.values.get(name) for name in ("prompt", "tools")}, None)
    return task if isinstance(task, Failure) else _normalized(task.prompt)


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
    """Return whether `best-of-n` wrote this row without a winner, other than because all candidates broke a rule."""
    given = row.given
    if not {"best", "unread", "completions"} <= given.keys() or given["best"] is not None or not given.get("error"):
        return False
    broke_a_rule = [each for each in given["unread"] or () if each["cause"] in RULES]
    return not given["completions"] or len(broke_a_rule) < len(given["completions"])


def _opponents(a: Entries, b: Entries, rubric: AnyRubric | None) -> Iterator[tuple[MaybeTask, Entry, Entry]]:
    """Pair the two sides' entries for one prompt, and yield each pair with the task that it is judged on."""
    pairs = {(own, other) for own in a for other in _partners(own, a[own], b, rubric)}
    pairs |= {(other, own) for own in b for other in _partners(own, b[own], a, rubric)}
    for of_a, of_b in sorted(pairs, key=repr):
        task = of_a if of_a == of_b else _shared_task(a[of_a], b[of_b], rubric)
        yield task, a[of_a], b[of_b]


def _partners(task: MaybeTask, entry: Entry, others: Entries, rubric: AnyRubric | None) -> list[MaybeTask]:
    """Return the tasks to pair an entry with: the same one, else all that agree, else any, to report the conflict."""
    if task in others:
        return [task]
    agreeing = [key for key, other in others.items() if not isinstance(_shared_task(entry, other, rubric), Failure)]
    return agreeing or [min(others, key=repr)]


def _shared_task(a: Entry, b: Entry, rubric: AnyRubric | None) -> MaybeTask:
    """Return the task that both entries are judged on. A rubric or reference in only one file holds for both."""
    tasks = [task_of_row(_filled_in(own.values, other.values), rubric) for own, other in ((a, b), (b, a))]
    first, second = sorted(tasks, key=repr)
    if isinstance(first, Failure):
        return first
    if isinstance(second, Failure):
        return second
    if first.rubric != second.rubric:
        return _RUBRICS_DIFFER
    if len({task.reference and _normalized(task.reference) for task in (first, second)}) > 1:
        return _REFERENCES_DIFFER
    return replace(first, prompt=_normalized(first.prompt))


def _filled_in(own: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(own)
    for columns in (RUBRIC_COLUMNS, REFERENCE_COLUMNS):
        if all(is_blank(own.get(name)) for name in columns):
            values |= {name: other.get(name) for name in columns}
    return values


def _pairs(a: Sequence[MaybeAnswer], b: Sequence[MaybeAnswer]) -> list[tuple[MaybeAnswer, MaybeAnswer]]:
    """Pair up the answers so that each is used, and equally often within its side unless that takes too many pairs."""
    count = math.lcm(len(a), len(b))
    if count > _MOST_PAIRS_TO_BALANCE:
        count = max(len(a), len(b))
    a, b = _shuffled(a), _shuffled(b)
    return [(a[i % len(a)], b[i % len(b)]) for i in range(count)]


def _shuffled(answers: Sequence[MaybeAnswer]) -> list[MaybeAnswer]:
    """Shuffle the answers with a seed from their content. In file order, the best might always meet the best."""
    ordered = sorted(answers, key=repr)
    if len(ordered) > 1:
        random.Random(repr(ordered)).shuffle(ordered)
    return ordered
