"""The rows of the Feedback Collection and the Preference Collection, in their published columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_reward import InputError, Rubric
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import PUBLISHED, Kind, published_prompt
from prometheus_reward.rows import Task, answer_of, task_of_row

Row = dict[str, Any]

COLUMNS: dict[Kind, list[str]] = {
    "grading": ["orig_instruction", "orig_criteria", "orig_response", "orig_score"],
    "comparing": ["orig_instruction", "orig_criteria", "orig_response_A", "orig_response_B", "orig_preference"],
}
_DESCRIPTIONS = [f"orig_score{grade}_description" for grade in range(1, 6)]
OPTIONAL_COLUMNS = ["orig_reference_answer", "orig_feedback", *_DESCRIPTIONS]


@dataclass(frozen=True)
class Example:
    """What a judge should say about one response, or about two."""

    task: Task
    responses: tuple[str, ...]
    critique: str
    label: str

    @property
    def kind(self) -> Kind:
        return "grading" if len(self.responses) == 1 else "comparing"


def feedback_row(example: Example) -> Row:
    descriptions = dict(zip(_DESCRIPTIONS, example.task.rubric.scores or (), strict=False))
    return _shared(example) | {"orig_response": example.responses[0], "orig_score": example.label} | descriptions


def preference_row(example: Example, a: Example, b: Example) -> Row:
    """`a` and `b` are the two responses' own gradings."""
    row = _shared(example) | {"orig_preference": example.label}
    for side, graded in (("A", a), ("B", b)):
        own = {"response": graded.responses[0], "score": graded.label, "feedback": graded.critique}
        row |= {f"orig_{name}_{side}": value for name, value in own.items()}
    return row


def example_of(row: Mapping[str, Any], kind: Kind) -> Example | Failure:
    *response_columns, label_column = COLUMNS[kind][2:]
    try:
        scores = [row[name] for name in _DESCRIPTIONS if row.get(name)]
        rubric = Rubric(row["orig_criteria"], scores or None)
    except InputError as error:
        return Failure(f"bad rubric: {error}")
    task = task_of_row({"prompt": row["orig_instruction"], "reference": row.get("orig_reference_answer")}, rubric)
    responses = [answer_of(row[name]) for name in response_columns]
    label = str(row[label_column]).strip().upper().removesuffix(".0")
    if failure := next((each for each in (task, *responses) if isinstance(each, Failure)), None):
        return failure
    if label not in PUBLISHED.format(kind).labels:
        return Failure(f"bad {label_column}: {label!r:.20} isn't one of {', '.join(PUBLISHED.format(kind).labels)}")
    assert isinstance(task, Task)
    return Example(
        task, tuple(map(str, responses)), PUBLISHED.without_verdicts(str(row.get("orig_feedback") or "")).strip(), label
    )


def _shared(example: Example) -> Row:
    task = example.task
    return {
        "instruction": published_prompt(example.kind, task, example.responses),
        "input": "",
        "output": f"{example.critique} {PUBLISHED.cue} {example.label}",
        "orig_instruction": task.prompt,
        "orig_criteria": task.rubric.criteria,
        "orig_reference_answer": task.reference,
        "orig_feedback": example.critique,
    }
