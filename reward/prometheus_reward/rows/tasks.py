"""From what callers pass to checked rows: a task and its answers, or why there is none."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows.conversation import Text, answer_text, prompt_text
from prometheus_reward.rows.rubric import DEFAULT_RUBRIC, Rubric, RubricLike

Rubrics = RubricLike | Sequence[RubricLike | None] | None
References = Sequence[Text | None] | None

RUBRIC_COLUMNS = ("rubric", "score_rubric")
REFERENCE_COLUMNS = ("reference", "reference_answer")


@dataclass(frozen=True)
class Task:
    """What the completions of one group share."""

    prompt: str
    rubric: Rubric
    reference: str | None = None


MaybeTask = Task | Failure
MaybeAnswer = str | Failure
Group = tuple[MaybeTask, Sequence[MaybeAnswer]]


def column(name: str, values: Iterable[Any], length: int | None = None) -> list[Any]:
    """The argument `name` as a list, checked to have one entry for each row."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"`{name}` must be a list with one entry for each row. For a single row, wrap it in [ ].")
    values = list(values)
    if length is not None and len(values) != length:
        raise InputError(f"There are {length} prompts but {len(values)} `{name}`. Pass one for each prompt.")
    return values


def tasks_of(prompts: Sequence[Text], rubric: Rubrics, references: References) -> list[MaybeTask]:
    """The tasks in a call's arguments. A bad rubric raises, since a slip there must not pass for one row's error."""
    prompts = column("prompts", prompts)
    rubrics = _rubric_for_each_row(rubric, len(prompts))
    if references is None:
        references = [None] * len(prompts)
    return list(map(_task, prompts, rubrics, column("references", references, len(prompts))))


def task_of_row(row: Mapping[str, Any], rubric: Rubric | None) -> MaybeTask:
    """A dataset row's task. `rubric` wins over the row's own."""
    if rubric is None:
        cell = _first_filled(row, RUBRIC_COLUMNS) or DEFAULT_RUBRIC
        try:
            rubric = _rubric_in_text_cell(cell) if isinstance(cell, str) else Rubric.load(cell, files=False)
        except InputError as error:
            return Failure(f"bad rubric: {error}")
    return _task(row.get("prompt"), rubric, _first_filled(row, REFERENCE_COLUMNS))


def answer_of(completion: object) -> MaybeAnswer:
    return _read("completion", answer_text, completion)


def answers_of(name: str, completions: Iterable[Any], length: int | None = None) -> list[MaybeAnswer]:
    return [answer_of(completion) for completion in column(name, completions, length)]


def _rubric_for_each_row(rubric: Rubrics, rows: int) -> list[Rubric]:
    if rubric is None:
        rubric = DEFAULT_RUBRIC
    if isinstance(rubric, Rubric | str | Path | Mapping):
        return [Rubric.load(rubric)] * rows
    load_text = functools.cache(Rubric.load)
    given = [DEFAULT_RUBRIC if _is_blank(each) else each for each in column("rubric", rubric, rows)]
    return [load_text(each) if isinstance(each, str) else Rubric.load(each) for each in given]


@functools.lru_cache(maxsize=1024)
def _rubric_in_text_cell(text: str) -> Rubric:
    return Rubric.load(text, files=False)


def _task(prompt: Any, rubric: Rubric, reference: Any) -> MaybeTask:
    prompt = _read("prompt", prompt_text, prompt)
    if isinstance(prompt, Failure):
        return prompt
    if _is_blank(reference):
        return Task(prompt, rubric)
    reference = _read("reference", answer_text, reference)
    if isinstance(reference, Failure):
        return reference
    return Task(prompt, rubric, reference or None)


def _read(name: str, to_text: Callable[[Text], str], value: Any) -> str | Failure:
    if type(value) is int:  # 42 is a fine answer, and has only one spelling.
        value = str(value)
    try:
        return to_text(value)
    except InputError as error:
        return Failure(f"bad {name}: {error}")


def _first_filled(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if not _is_blank(row.get(name))), None)


def _is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float):
        return math.isnan(value)  # How pandas leaves a cell empty.
    return value is None
