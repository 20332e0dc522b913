"""Reads the rows to audit and their labels, in a user's own forms or in those of the papers' benchmarks."""

import contextlib
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.audit.data import LABEL_COLUMNS, Pair, Response, Winner
from prometheus_reward.errors import Failure, InputError, SettingNeeded
from prometheus_reward.jobs import listed
from prometheus_reward.prompts import parse_published_prompt
from prometheus_reward.reports import stats
from prometheus_reward.rows import TASK_COLUMNS, AnyRubric, Checklist, answer_of, task_cells, task_of_row
from prometheus_reward.tables import Row, Table

Entry = list[Response] | Pair
"""What one row holds: one response or several, or a pair."""
Numbering = Mapping[float, Winner]
"""Which winner each of a file's numeric labels stands for."""

_CATEGORY_COLUMNS = ("category", "source", "scenario")
_CRITERION_LABEL_COLUMNS = ("criterion_labels", "ground_truth")
OPTIONAL_COLUMNS = (
    *TASK_COLUMNS,
    *LABEL_COLUMNS,
    *_CRITERION_LABEL_COLUMNS,
    *_CATEGORY_COLUMNS,
    "winner",
    "tie",
    "idx",
)
_PASS_OR_FAIL = {
    **dict.fromkeys(["pass", "passed", "true", "yes", "met"], 1.0),
    **dict.fromkeys(["fail", "failed", "false", "no", "unmet"], 0.0),
}
_NO_LABEL = ("", "n/a", "cannot_assess")
_PAIR_SIDES = ("completion_a", "completion_b")
_WINNER_COLUMNS = ("winner", "label")
_AUTO_J_SIDES = ("response 1", "response 2")
_AUTO_J_NUMBERING: Numbering = {0: "A", 1: "B", 2: "tie"}
_WINNER_WORDS: dict[str, Winner] = {
    "a": "A",
    "b": "B",
    "tie": "tie",
    # JudgeBench.
    "a>b": "A",
    "b>a": "B",
    "a=b": "tie",
    # Chatbot Arena.
    "model_a": "A",
    "model_b": "B",
    "tie (bothbad)": "tie",
}


@dataclass(frozen=True)
class AuditRowReader:
    """Reads one row, with a method for each form. Each method raises `InputError` if the row can't be used."""

    values: dict[str, Any]
    default_rubric: AnyRubric | None
    reasoning_opened: bool
    numbering: Numbering

    def group(self) -> Entry:
        completions = _or_raise(listed(self.values.get("completions")))
        # An empty list is read as one missing completion.
        return [self._response(self.values, completion) for completion in completions or [None]]

    def single(self) -> Entry:
        labels = self._labels()
        response = self._response(self.values, self.values.get("completion"))
        rubric = response.task.rubric
        criterion_labels = self._criterion_labels(rubric)
        if isinstance(rubric, Checklist) and not criterion_labels:
            self._refuse_ambiguous_labels(rubric)
        return [replace(response, labels=labels, criterion_labels=criterion_labels)]

    def pair(self) -> Entry:
        return self._labelled_pair(_PAIR_SIDES)

    def preference(self) -> Entry:
        a, b = (self._response(self.values, self.values.get(name)) for name in ("chosen", "rejected"))
        return Pair(a, b, self._tie_or_a())

    def benchmark_single(self) -> Entry:
        """Read a row of Vicuna Bench, MT Bench, FLASK or Feedback Bench."""
        fields = parse_published_prompt(str(self.values.get("instruction")))
        labels = self._labels()
        idx = str(self.values["idx"]) if "idx" in self.values else None
        return [replace(self._response(fields, fields["completion"]), labels=labels, idx=idx)]

    def benchmark_pair(self) -> Entry:
        """Read a row of HHH Alignment, MT Bench Human Judgment or Preference Bench."""
        chosen = parse_published_prompt(str(self.values.get("chosen_instruction")))
        rejected = parse_published_prompt(str(self.values.get("rejected_instruction")))
        a, b = (self._response(chosen, side["completion"]) for side in (chosen, rejected))
        return Pair(a, b, self._tie_or_a())

    def auto_j_pair(self) -> Entry:
        return self._labelled_pair(_AUTO_J_SIDES)

    def _labelled_pair(self, sides: Sequence[str]) -> Pair:
        a, b = (self._response(self.values, self.values.get(name)) for name in sides)
        return Pair(a, b, _winner_of(_first_given(self.values, _WINNER_COLUMNS), self.numbering))

    def _response(self, task_fields: dict[str, Any], completion: object) -> Response:
        task = _or_raise(task_of_row(task_fields, self.default_rubric))
        answer = _or_raise(answer_of(completion, task_fields.get("prompt"), self.reasoning_opened))
        category = _first_given(self.values, _CATEGORY_COLUMNS)
        return Response(task, answer, category=None if category is None else str(category))

    def _labels(self) -> dict[str, float]:
        labels = {}
        for name in LABEL_COLUMNS:
            cell = self.values.get(name)
            try:
                grades = _grades_in(cell)
            except (TypeError, ValueError):
                raise InputError(f"bad {name}: {cell!r:.40} isn't a number, pass or fail") from None
            if grades:
                labels[name] = statistics.fmean(grades)
        return labels

    def _criterion_labels(self, rubric: AnyRubric) -> tuple[float | None, ...]:
        """Return for each criterion of a checklist 1 if it is labelled as met, 0 if as unmet, and else None."""
        items = listed(_first_given(self.values, _CRITERION_LABEL_COLUMNS))
        is_named = self.values.get("criterion_labels") not in (None, "")
        # Labels for the row's own checklist say nothing of another one that takes its place.
        is_replaced = self.default_rubric is not None and task_cells(self.values)["rubric"] is not None
        if is_replaced:
            return ()
        if isinstance(rubric, Checklist) and isinstance(items, list) and len(items) == len(rubric.criteria):
            with contextlib.suppress(TypeError, ValueError):
                labels = tuple(map(_grade_in, items))
                if set(labels) <= {0, 1, None}:
                    return labels
        if is_named:  # A `ground_truth` may be anything else, such as the right answer.
            raise InputError(
                "bad criterion_labels: it must list MET or UNMET for each criterion of the row's checklist"
            )
        return ()

    def _refuse_ambiguous_labels(self, checklist: Checklist) -> None:
        """Raise if a list of labels may be one for each criterion. Averaged as raters', they would ignore points."""
        for name in LABEL_COLUMNS:
            grades = _grades_in(self.values.get(name))
            if len(grades) == len(checklist.criteria) > 1 and set(grades) <= {0, 1}:
                raise SettingNeeded(
                    f"`{name}` may have a label for each criterion, or for each rater. For criteria, pass "
                    f"--column criterion_labels={name} --column {name}=. For raters, give their mean."
                )

    def _tie_or_a(self) -> Winner:
        is_tie = str(self.values.get("tie")).strip().lower() in ("1", "1.0", "true", "yes")
        return "tie" if is_tie else "A"


FORMS: dict[tuple[str, ...], Callable[[AuditRowReader], Entry]] = {
    ("prompt", "completions"): AuditRowReader.group,
    ("prompt", "completion"): AuditRowReader.single,
    ("prompt", *_PAIR_SIDES): AuditRowReader.pair,
    ("prompt", "chosen", "rejected"): AuditRowReader.preference,
    ("instruction", "gpt4_score"): AuditRowReader.benchmark_single,
    ("chosen_instruction", "rejected_instruction"): AuditRowReader.benchmark_pair,
    ("prompt", *_AUTO_J_SIDES): AuditRowReader.auto_j_pair,
}
"""Each form's columns, and how to read it. A table has the first form whose columns it holds."""


def numbering_and_rows(table: Table, max_rows: int) -> tuple[Numbering, Iterator[Row]]:
    """Return what the table's numeric winners mean, and its rows. This reads ahead, so don't use `table.rows` after."""
    sides = tuple(table.form[1:])
    if sides not in (_PAIR_SIDES, _AUTO_J_SIDES):
        return {}, table.rows
    head = list(itertools.islice(table.rows, max_rows))
    cells = [_first_given(row.values, _WINNER_COLUMNS) for row in head]
    numbering = _numbering_of(cells, [table.found[side] for side in sides], has_scenario="scenario" in table.found)
    return numbering, itertools.chain(head, table.rows)


def _numbering_of(cells: Sequence[Any], sides: Sequence[str], has_scenario: bool) -> Numbering:
    """Work out what numeric winners mean, from a file's labels and its names for the two completion columns."""
    labels = [cell for cell in cells if cell is not None]
    numbers = [number for number in map(_as_number, labels) if number is not None]
    if not numbers or len(numbers) < len(labels) / 2:
        return {}  # Stray numbers among words are bad rows.

    if tuple(side.lower() for side in sides) == _AUTO_J_SIDES:
        # Without a 0 or Auto-J's `scenario`, the labels may as well name the columns. Too few give no figure anyway.
        if 0 in numbers or has_scenario or len(numbers) < stats.MIN_ROWS:
            return _AUTO_J_NUMBERING
    elif set(numbers) <= (numbering := _numbering_in_names(*sides)).keys():
        return numbering

    seen = ", ".join(f"{number:g}" for number in sorted(set(numbers)))
    raise InputError(
        f"The winners are numbers ({seen:.60}), and the file doesn't settle which means {sides[0]!r} and which "
        f"{sides[1]!r}: in LLMBar 1 is the first answer, and in Auto-J the second. Write them as A, B or tie."
    )


def _numbering_in_names(name_a: str, name_b: str) -> Numbering:
    """Read the numbering from the ends of the columns' names, as in LLMBar, where 1 means `output_1`."""
    a, b = (re.search(r"\d+$", name.strip()) for name in (name_a, name_b))
    if a and b and int(a[0]) != int(b[0]):
        return {int(a[0]): "A", int(b[0]): "B"}
    return {}


def _winner_of(cell: object, numbering: Numbering) -> Winner | None:
    if cell is None:
        return None
    if (number := _as_number(cell)) is not None and number in numbering:
        return numbering[number]
    if winner := _WINNER_WORDS.get(str(cell).strip().lower()):
        return winner
    spellings = [*_WINNER_WORDS, *(f"{number:g}" for number in numbering)]
    raise InputError(f"bad winner: {cell!r:.40} isn't one of {', '.join(spellings)}")


def _as_number(cell: object) -> float | None:
    try:
        return float(str(cell))
    except ValueError:
        return None


def _first_given(values: dict[str, Any], columns: Sequence[str]) -> object:
    """Return the first cell that isn't None or "". Unlike in `rows.first_filled`, white space counts as a value."""
    return next((values[name] for name in columns if values.get(name) not in (None, "")), None)


def _grades_in(cell: Any) -> list[float]:
    """Return the grades in a cell that holds one or lists several, leaving out missing ones."""
    items = listed(cell)
    if isinstance(items, Failure):
        items = [cell]
    return [grade for grade in map(_grade_in, items) if grade is not None]


def _grade_in(label: Any) -> float | None:
    """Return a label as a number, with 1 for a pass and 0 for a fail. Agreement goes by order, so any scale does."""
    if isinstance(label, str):
        word = label.strip().lower()
        # In a grade, a comma can only be a decimal comma.
        label = None if word in _NO_LABEL else _PASS_OR_FAIL.get(word, word.replace(",", "."))
    return float(label) if label is not None and math.isfinite(float(label)) else None


def _or_raise[T](value: T | Failure) -> T:
    if isinstance(value, Failure):
        raise InputError(value.message)
    return value
