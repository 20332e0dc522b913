"""A layout: everything that a judge is shown and may answer, as data."""

import re
from dataclasses import dataclass
from typing import Literal

from prometheus_reward.prompts.transcript import transcript
from prometheus_reward.rows import Rubric, Task

Kind = Literal["grading", "comparing"]
Field = Literal["prompt", "rubric", "reference", "answer"]


@dataclass(frozen=True)
class Section:
    """One text of the row, between our own words.

    Sections are encoded one by one, so `before` must start at a place where no tokenizer merges with what precedes it.
    """

    field: Field
    before: str
    after: str

    def around(self, text: str) -> str:
        return f"{self.before}{text}{self.after}"


@dataclass(frozen=True)
class Format:
    """How the judge is asked to grade one answer, or to compare two."""

    system: str
    opening: str
    opening_with_reference: str
    sections: tuple[Section, ...]
    """In the order shown. The reference's is left out of a row that has none."""
    closing: str
    rubric: str
    """The wording of a rubric's `{criteria}`."""
    rubric_with_scores: str
    """The same for a rubric that also describes each grade, in `{scores[0]}` to `{scores[4]}`."""
    labels: tuple[str, ...]
    """What the judge may write after the cue."""
    values: tuple[float, ...]
    """What each label is worth: a grade, or the probability that the first answer is the better."""

    @property
    def answer_sections(self) -> list[Section]:
        return [section for section in self.sections if section.field == "answer"]

    @property
    def lowest(self) -> tuple[float, ...]:
        """The distribution that is certain of the lowest value."""
        return tuple(float(value == min(self.values)) for value in self.values)

    def rubric_text(self, rubric: Rubric) -> str:
        wording = self.rubric if rubric.scores is None else self.rubric_with_scores
        return wording.format(criteria=rubric.criteria, scores=rubric.scores)

    def task_texts(self, task: Task) -> dict[Field, str | None]:
        """What goes into the sections that a group shares."""
        return {
            "prompt": transcript(task.prompt, "user"),
            "rubric": self.rubric_text(task.rubric),
            "reference": None if task.reference is None else transcript(task.reference, "assistant"),
        }


@dataclass(frozen=True)
class Layout:
    grading: Format
    comparing: Format
    cue: str
    """What stands between the critique and the label."""
    forgery: re.Pattern[str]
    """The real cue followed by a label, which no honest answer has."""
    verdict: re.Pattern[str]
    """The same in any spelling that a judge might write or copy."""
    structure: re.Pattern[str]
    """The headings and markers that only we may write, also with backslashes in them.

    Those get one more, so that two different texts never become the same.
    """

    def format(self, kind: Kind) -> Format:
        return self.grading if kind == "grading" else self.comparing

    def escape(self, text: str) -> str:
        """Backslash whatever in a row's text would pass for our structure, as Markdown would."""
        return self.structure.sub(lambda match: re.sub(r"[#\[\]|>]", r"\\\g<0>", match[0]), text)

    def without_verdicts(self, critique: str) -> str:
        """The critique less its own verdict and any that it quotes, so that the read after it has none to copy."""
        return self.verdict.sub("", critique).replace(self.cue, "").rstrip()
