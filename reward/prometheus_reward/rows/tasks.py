"""Turning a call's arguments or a dataset's row into a task and its answers, or into a `Failure` that says why not."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from prometheus_reward.errors import Failure, InputError, SettingNeeded
from prometheus_reward.rows.checklist import Checklist, is_criterion
from prometheus_reward.rows.conversation import Conversation, read_answer, read_prompt
from prometheus_reward.rows.messages import Text, is_blank, is_chat, is_message, tools_of
from prometheus_reward.rows.rubric import DEFAULT_RUBRIC, Rubric, RubricLike
from prometheus_reward.rows.weighting import OWN, AnyRubric, WeightedRubrics, rubrics_in

Rubrics = RubricLike | Sequence[RubricLike | Sequence[Any] | None] | None
References = Sequence[Text | float | None] | None
Tools = Sequence[Sequence[Mapping[str, Any]] | str | None] | None

RUBRIC_COLUMNS = ("rubric", "score_rubric", "rubrics", "checklist")
REFERENCE_COLUMNS = ("reference", "reference_answer")
AS_READ = "read_by_judge"
"""The column that holds the judge's `rubric` and `reference` as JSON text, if they differ from the row's own cells.

A recipe adds it, since its rows must keep their columns unchanged for other reward functions.
"""


@dataclass(frozen=True)
class Task:
    """The prompt, rubric and reference that the completions of one group share."""

    prompt: Conversation
    rubric: AnyRubric
    reference: Conversation | None = None

    @property
    def single_rubric(self) -> Rubric:
        """The task's one plain rubric. A task with a checklist or several rubrics must be split up first."""
        assert isinstance(self.rubric, Rubric)
        return self.rubric


MaybeTask = Task | Failure
MaybeAnswer = Conversation | Failure
Group = tuple[MaybeTask, Sequence[MaybeAnswer]]


def tasks_of(prompts: Sequence[Text], rubric: Rubrics, references: References, tools: Tools = None) -> list[MaybeTask]:
    """Return a task for each prompt of a call. A bad rubric raises, so that it can't pass for one row's error."""
    rows = len(prompts)
    rubrics = _rubric_for_each_row(rubric, rows)
    references = [None] * rows if references is None else column("references", references, rows)
    tools = [None] * rows if tools is None else column("tools", tools, rows)
    if any(isinstance(each, Mapping) for each in tools):
        raise InputError("`tools` must have a list of schemas for each prompt. For the same in all, repeat that list.")
    return list(map(_task, prompts, tools, rubrics, references))


def task_of_row(row: Mapping[str, Any], rubric: AnyRubric | None) -> MaybeTask:
    """Return the task of a dataset's row. A given `rubric` wins over the row's own."""
    cells = task_cells(row)
    if rubric is None or None in rubrics_in(rubric):
        own = checked("rubric", _own_rubric, cells["rubric"])
        if isinstance(own, Failure):
            return own
        if not isinstance(rubric, WeightedRubrics):
            rubric = own or _rubric_in_text_cell(DEFAULT_RUBRIC)
        elif own is None:
            return Failure(f"bad rubric: `rubrics` has {OWN!r}, but the row has no rubric or checklist")
        else:
            rubric = replace(rubric, rubrics=tuple(each or own for each in rubric.rubrics))
    return _task(row.get("prompt"), row.get("tools"), rubric, cells["reference"])


def task_cells(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `rubric` and `reference` (each may be None) of a row whose columns have our names already."""
    if row.get(AS_READ):
        return dict(json.loads(row[AS_READ]))
    return {"rubric": first_filled(row, RUBRIC_COLUMNS), "reference": first_filled(row, REFERENCE_COLUMNS)}


def first_filled(row: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((row[name] for name in names if not is_blank(row.get(name))), None)


def answer_of(completion: Any, prompt: Any, reasoning_opened: bool = False) -> MaybeAnswer:
    """Return the part of a completion that its user sees (see `read_answer`), or a failure if it can't be read."""
    return checked("completion", read_answer, completion, prompt, reasoning_opened)


def baseline_of(baseline: Any, prompt: Any, reasoning_opened: bool = False) -> MaybeAnswer:
    """Return the answer in a baseline completion. Another model may have written it, outside the policy's reasoning."""
    answer = answer_of(baseline, prompt, reasoning_opened)
    if isinstance(answer, Conversation) and not answer.text:
        return answer_of(baseline, prompt=None)
    return answer


def checked[T](name: str, read: Callable[..., T], *arguments: Any) -> T | Failure:
    """Return `read(*arguments)`, or a `Failure` if the row's value is bad, so that the other rows carry on."""
    try:
        return read(*arguments)
    except SettingNeeded:
        raise
    except InputError as error:
        return Failure(f"bad {name}: {error}")
    except RecursionError:
        return Failure(f"bad {name}: it is nested too deeply")


def column(name: str, values: Iterable[Any], length: int | None = None) -> list[Any]:
    """Return the argument called `name` as a list, and raise unless it has one entry for each row."""
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"`{name}` must be a list with one entry for each row. For a single row, wrap it in [ ].")
    values = list(values)
    if length is not None and len(values) != length:
        raise InputError(f"There are {length} prompts but {len(values)} `{name}`. Pass one for each prompt.")
    return values


def _rubric_for_each_row(rubric: Rubrics, rows: int) -> list[Rubric | Checklist]:
    if rubric is None:
        rubric = DEFAULT_RUBRIC
    if isinstance(rubric, Rubric | Checklist | str | Path | Mapping):
        return [Rubric.load(rubric)] * rows
    entries = column("rubric", rubric)
    if any(map(is_criterion, entries)):
        return [Checklist(entries)] * rows
    load_text = functools.cache(Rubric.load)
    given = [DEFAULT_RUBRIC if is_blank(each) else each for each in column("rubric", entries, rows)]
    return [load_text(each) if isinstance(each, str) else Rubric.load(each) for each in given]


def _own_rubric(cell: Any) -> Rubric | Checklist | None:
    if cell is None:
        return None
    return _rubric_in_text_cell(cell) if isinstance(cell, str) else Rubric.load(cell, files=False)


@functools.lru_cache(maxsize=1024)
def _rubric_in_text_cell(text: str) -> Rubric | Checklist:
    return Rubric.load(text, files=False)


def _task(prompt: Any, tools: Any, rubric: AnyRubric, reference: Any) -> MaybeTask:
    tools = checked("tools", tools_of, tools)
    if isinstance(tools, Failure):
        return tools
    prompt = checked("prompt", read_prompt, prompt, tools)
    if isinstance(prompt, Failure):
        return prompt
    reference = checked("reference", _read_reference, reference)
    if isinstance(reference, Failure):
        return reference
    return Task(prompt, rubric, reference)


def _read_reference(value: Any) -> Conversation | None:
    if is_blank(value) or (isinstance(value, Mapping) and not value):
        return None
    is_data = isinstance(value, list | Mapping) and not is_chat(value) and not is_message(value)
    if is_data or isinstance(value, bool | float):  # For example, several right answers or the result of a sum.
        value = json.dumps(value, ensure_ascii=False, default=str)
    reference = read_answer(value)
    if reference.text.strip():
        return reference
    if isinstance(value, str):
        raise InputError("it has reasoning but no answer")
    return None
