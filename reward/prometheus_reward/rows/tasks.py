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

    instruction: str
    rubric: Rubric
    reference: str | None = None


def column(name: str, values: Iterable[Any], length: int | None = None) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"`{name}` must be a list with one entry for each row. For a single row, wrap it in [ ].")
    values = list(values)
    if length is not None and len(values) != length:
        raise InputError(f"There are {length} prompts but {len(values)} `{name}`. Pass one for each prompt.")
    return values


def tasks_of(prompts: Sequence[Text], rubric: Rubrics, references: References) -> list[Task | Failure]:
    """Rubrics that the caller names are checked at once: a slip there must not pass for a row's error."""
    prompts = column("prompts", prompts)
    if rubric is None or isinstance(rubric, Rubric | str | Path | Mapping):
        rubrics = [Rubric.load(DEFAULT_RUBRIC if rubric is None else rubric)] * len(prompts)
    else:
        load = functools.cache(Rubric.load)
        given = (DEFAULT_RUBRIC if _blank(each) else each for each in column("rubric", rubric, len(prompts)))
        rubrics = [load(each) if isinstance(each, str) else Rubric.load(each) for each in given]
    references = [None] * len(prompts) if references is None else column("references", references, len(prompts))
    return [_task(*row) for row in zip(prompts, rubrics, references, strict=True)]


def task_of_row(row: Mapping[str, Any], rubric: Rubric | None) -> Task | Failure:
    """A dataset row's task. `rubric` wins over the row's own."""
    if rubric is None:
        own = _first_filled(row, RUBRIC_COLUMNS) or DEFAULT_RUBRIC
        try:
            rubric = _cell_rubric(own) if isinstance(own, str) else Rubric.load(own, files=False)
        except InputError as error:
            return Failure(f"bad rubric: {error}")
    return _task(row.get("prompt"), rubric, _first_filled(row, REFERENCE_COLUMNS))


def answer_of(completion: object) -> str | Failure:
    return _checked("completion", answer_text, completion)


@functools.lru_cache(maxsize=1024)
def _cell_rubric(text: str) -> Rubric:
    return Rubric.load(text, files=False)


def _task(prompt: Any, rubric: Rubric, reference: Any) -> Task | Failure:
    instruction = _checked("prompt", prompt_text, prompt)
    if isinstance(instruction, Failure):
        return instruction
    answer = "" if _blank(reference) else _checked("reference", answer_text, reference)
    return answer if isinstance(answer, Failure) else Task(instruction, rubric, answer or None)


def _checked(name: str, read: Callable[[Text], str], value: Any) -> str | Failure:
    try:
        return read(str(value) if type(value) is int else value)  # 42 is a fine answer, and has one spelling.
    except InputError as error:
        return Failure(f"bad {name}: {error}")


def _first_filled(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if not _blank(row.get(name))), None)


def _blank(value: object) -> bool:
    """Also NaN, which is how pandas leaves a cell empty."""
    return (
        value is None
        or (isinstance(value, str) and not value.strip())
        or (isinstance(value, float) and math.isnan(value))
    )
