"""The rows of the Feedback Collection and the Preference Collection, in their published columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward import InputError, Rubric
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import MARKER, PUBLISHED, Kind, published_prompt
from prometheus_reward.results import GRADES
from prometheus_reward.rows import Conversation, Task, answer_of, task_of_row

Row = dict[str, Any]

_ANSWER_COLUMNS: dict[Kind, list[str]] = {
    "grading": ["orig_response"],
    "comparing": ["orig_response_A", "orig_response_B"],
}
_LABEL_COLUMN: dict[Kind, str] = {"grading": "orig_score", "comparing": "orig_preference"}
_DESCRIPTION_COLUMNS = [f"orig_score{grade}_description" for grade in GRADES]
OPTIONAL_COLUMNS = ["orig_reference_answer", "orig_feedback", *_DESCRIPTION_COLUMNS]


@dataclass(frozen=True)
class Example:
    """What a judge should say about one answer, or about two."""

    task: Task
    answers: tuple[Conversation, ...]
    critique: str
    value: float
    """The grade. In a comparison, 1 if the first answer is the better and 0 if the second is."""

    @property
    def kind(self) -> Kind:
        return kind_of(self.answers)

    @property
    def label(self) -> str:
        """The grade or the winner, as the published collections write it."""
        format_ = PUBLISHED.format(self.kind)
        return format_.labels[format_.values.index(self.value)]


def kind_of(answers: Sequence[Conversation]) -> Kind:
    return "grading" if len(answers) == 1 else "comparing"


def required_columns(kind: Kind) -> list[str]:
    return ["orig_instruction", "orig_criteria", *_ANSWER_COLUMNS[kind], _LABEL_COLUMN[kind]]


def feedback_row(example: Example) -> Row:
    descriptions = dict(zip(_DESCRIPTION_COLUMNS, example.task.single_rubric.scores or (), strict=False))
    graded = {"orig_response": example.answers[0].text, "orig_score": example.label}
    return _common_columns(example) | graded | descriptions


def preference_row(a: Example, b: Example, critique: str) -> Row:
    """Return a row that compares two graded answers to one task. The higher grade wins."""
    comparison = Example(a.task, a.answers + b.answers, critique, value=float(a.value > b.value))
    return _common_columns(comparison) | {
        "orig_preference": comparison.label,
        "orig_response_A": a.answers[0].text,
        "orig_score_A": a.label,
        "orig_feedback_A": a.critique,
        "orig_response_B": b.answers[0].text,
        "orig_score_B": b.label,
        "orig_feedback_B": b.critique,
    }


def example_of(row: Mapping[str, Any], kind: Kind) -> Example | Failure:
    descriptions = [row[name] for name in _DESCRIPTION_COLUMNS if row.get(name)]
    try:
        rubric = Rubric(row.get("orig_criteria", ""), descriptions or None)
    except InputError as error:
        return Failure(f"bad rubric: {error}")
    prompt, reference = row.get("orig_instruction"), row.get("orig_reference_answer")
    task = task_of_row({"prompt": prompt, "tools": row.get("tools"), "reference": reference}, rubric)
    if isinstance(task, Failure):
        return task

    answers = []
    for name in _ANSWER_COLUMNS[kind]:
        answer = answer_of(row.get(name), prompt)
        if isinstance(answer, Failure):
            return answer
        answers.append(answer)

    format_ = PUBLISHED.format(kind)
    label = str(row.get(_LABEL_COLUMN[kind])).strip().upper().removesuffix(".0")
    if label not in format_.labels:
        return Failure(f"bad {_LABEL_COLUMN[kind]}: {label!r:.20} isn't one of {', '.join(format_.labels)}")
    critique = PUBLISHED.without_verdicts(str(row.get("orig_feedback") or "")).strip()
    return Example(task, tuple(answers), critique, format_.values[format_.labels.index(label)])


def _common_columns(example: Example) -> Row:
    """Return the columns that both collections have. The prompt, reference and answers must be one turn each."""
    task = example.task
    return {
        "instruction": published_prompt(example.kind, task, example.answers),
        "input": "",
        "output": f"{example.critique} {MARKER} {example.label}",
        "orig_instruction": task.prompt.text,
        "orig_criteria": task.single_rubric.criteria,
        "orig_reference_answer": task.reference.text if task.reference else None,
        "orig_feedback": example.critique,
    }
