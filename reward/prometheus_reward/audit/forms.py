"""The forms that a row to audit can take: a user's own, or those of the papers' benchmarks."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from prometheus_reward.audit.data import LABEL_COLUMNS, Pair, Response, Winner
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs import listed
from prometheus_reward.prompts import parse_published_prompt
from prometheus_reward.rows import REFERENCE_COLUMNS, RUBRIC_COLUMNS, Rubric, answer_of, task_of_row

T = TypeVar("T")
Entry = list[Response] | Pair
"""What one row holds."""

_CATEGORY_COLUMNS = ("category", "source", "scenario")
OPTIONAL_COLUMNS = (*RUBRIC_COLUMNS, *REFERENCE_COLUMNS, *LABEL_COLUMNS, *_CATEGORY_COLUMNS, "winner", "tie", "idx")
_WINNERS: dict[str, Winner] = {"a": "A", "b": "B", "tie": "tie"}
_AUTO_J_WINNERS: dict[str, Winner] = {"0": "A", "1": "B", "2": "tie"}


@dataclass(frozen=True)
class RowReader:
    """One method for each form. Each raises `InputError` for a row that can't be used."""

    values: dict[str, Any]
    default_rubric: Rubric | None
    reasoning_opened: bool

    def group(self) -> Entry:
        completions = _or_raise(listed(self.values.get("completions")))
        # An empty list is read as one missing completion.
        return [self._response(self.values, completion) for completion in completions or [None]]

    def single(self) -> Entry:
        labels = self._labels()
        return [replace(self._response(self.values, self.values.get("completion")), labels=labels)]

    def pair(self) -> Entry:
        a, b = (self._response(self.values, self.values.get(name)) for name in ("completion_a", "completion_b"))
        return Pair(a, b, self._winner(_WINNERS))

    def preference(self) -> Entry:
        a, b = (self._response(self.values, self.values.get(name)) for name in ("chosen", "rejected"))
        return Pair(a, b, self._tie_or_a())

    def benchmark_single(self) -> Entry:
        """Vicuna Bench, MT Bench, FLASK and Feedback Bench."""
        fields = parse_published_prompt(str(self.values.get("instruction")))
        labels = self._labels()
        idx = str(self.values["idx"]) if "idx" in self.values else None
        return [replace(self._response(fields, fields["completion"]), labels=labels, idx=idx)]

    def benchmark_pair(self) -> Entry:
        """HHH Alignment, MT Bench Human Judgment and Preference Bench."""
        chosen = parse_published_prompt(str(self.values.get("chosen_instruction")))
        rejected = parse_published_prompt(str(self.values.get("rejected_instruction")))
        a, b = (self._response(chosen, side["completion"]) for side in (chosen, rejected))
        return Pair(a, b, self._tie_or_a())

    def auto_j_pair(self) -> Entry:
        a, b = (self._response(self.values, self.values.get(name)) for name in ("response 1", "response 2"))
        return Pair(a, b, self._winner(_AUTO_J_WINNERS))

    def _response(self, task_fields: dict[str, Any], completion: object) -> Response:
        task = _or_raise(task_of_row(task_fields, self.default_rubric))
        answer = _or_raise(answer_of(completion, task_fields.get("prompt"), self.reasoning_opened))
        category = self._first_filled(_CATEGORY_COLUMNS)
        return Response(task, answer, category=None if category is None else str(category))

    def _labels(self) -> dict[str, float]:
        labels = {}
        for name in LABEL_COLUMNS:
            cell = self.values.get(name)
            try:
                grades = _grades_in(cell)
            except (TypeError, ValueError):
                raise InputError(f"bad {name}: {cell!r:.40} isn't a number") from None
            if grades:
                labels[name] = statistics.fmean(grades)
        return labels

    def _tie_or_a(self) -> Winner:
        is_tie = str(self.values.get("tie")).strip().lower() in ("1", "1.0", "true", "yes")
        return "tie" if is_tie else "A"

    def _winner(self, spellings: dict[str, Winner]) -> Winner | None:
        cell = self._first_filled(("winner", "label"))
        if cell is None:
            return None
        spelling = str(cell).strip().lower()
        if spelling not in spellings:
            raise InputError(f"bad winner: {cell!r:.40} isn't one of {', '.join(spellings)}")
        return spellings[spelling]

    def _first_filled(self, columns: Sequence[str]) -> object:
        return next((self.values[name] for name in columns if self.values.get(name) not in (None, "")), None)


FORMS: dict[tuple[str, ...], Callable[[RowReader], Entry]] = {
    ("prompt", "completions"): RowReader.group,
    ("prompt", "completion"): RowReader.single,
    ("prompt", "completion_a", "completion_b"): RowReader.pair,
    ("prompt", "chosen", "rejected"): RowReader.preference,
    ("instruction", "gpt4_score"): RowReader.benchmark_single,
    ("chosen_instruction", "rejected_instruction"): RowReader.benchmark_pair,
    ("prompt", "response 1", "response 2"): RowReader.auto_j_pair,
}
"""Each form's columns, and how to read it. A table has the first form whose columns it holds."""


def _grades_in(cell: Any) -> list[float]:
    """The grades in a cell that holds one or lists several, less those that are missing."""
    items = listed(cell)
    if isinstance(items, Failure):
        items = [cell]
    grades = []
    for item in items:
        if item in (None, "", "N/A"):
            continue
        # In a grade, a comma can only be a decimal comma.
        grade = float(item.replace(",", ".") if isinstance(item, str) else item)
        if math.isfinite(grade):
            grades.append(grade)
    return grades


def _or_raise(value: T | Failure) -> T:
    if isinstance(value, Failure):
        raise InputError(value.message)
    return value
