"""A layout: everything that a judge is shown and may answer, as data."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from prometheus_reward.prompts.transcript import transcript
from prometheus_reward.rows import THINK, Rubric, Task

Kind = Literal["grading", "comparing"]
Field = Literal["prompt", "rubric", "reference", "answer", "nothing"]

ESCAPED_CHARACTERS = "#[]|>"
_ESCAPED = re.compile(f"[{re.escape(ESCAPED_CHARACTERS)}]")


@dataclass(frozen=True)
class Section:
    """One text of the row, with the layout's wording before and after it.

    Sections are tokenized one by one, so `before` must begin where no tokenizer merges, such as at the start of a line.
    """

    field: Field
    before: str
    after: str

    def around(self, text: str) -> str:
        return f"{self.before}{text}{self.after}"


@dataclass(frozen=True)
class Format:
    """How the judge is asked to grade one answer, or to compare two."""

    opening: str
    opening_with_reference: str
    sections: tuple[Section, ...]
    """The sections in the order shown. A row without a reference leaves that section out."""
    closing: str
    rubric: str
    """The format string that shows a rubric, with `{criteria}`."""
    rubric_with_scores: str
    """The format string for a rubric that also describes each grade, in `{scores[0]}` to `{scores[4]}`."""
    cue: str
    """The text between the critique and the label, spaces included. Without a space in front, it starts a line."""
    labels: tuple[str, ...]
    """What the judge may write after the cue."""
    values: tuple[float, ...]
    """What each label is worth: a grade, or the probability that the first answer is the better."""
    system: str = ""
    """Text that stands before the opening, inside the user's turn, as in Prometheus's training."""
    system_message: str | None = None

    @property
    def answer_sections(self) -> list[Section]:
        return [section for section in self.sections if section.field == "answer"]

    @property
    def lowest(self) -> tuple[float, ...]:
        """The distribution over the labels that puts all probability on the lowest value."""
        return tuple(float(value == min(self.values)) for value in self.values)

    def expected_value(self, probs: tuple[float, ...]) -> float:
        return sum(p * value for p, value in zip(probs, self.values, strict=True))

    def rubric_text(self, rubric: Rubric) -> str:
        wording = self.rubric if rubric.scores is None else self.rubric_with_scores
        return wording.format(criteria=rubric.criteria, scores=rubric.scores)

    def task_texts(self, task: Task) -> dict[Field, str | None]:
        """Return the text of each field that a group's completions share."""
        return {
            "prompt": transcript(task.prompt, "user"),
            "rubric": self.rubric_text(task.single_rubric),
            "reference": None if task.reference is None else transcript(task.reference, "assistant"),
            "nothing": "",
        }

    def with_answers_last(self) -> "Format":
        """Return this format with the sections that a group shares first, so that they form a common prefix."""
        order = ["nothing", "rubric", "prompt", "reference", "answer"]
        *sections, last = self.sections
        if not self.closing:  # The last section ended the prompt, so it has no blank line after it yet.
            last = replace(last, after=f"{last.after}\n\n")
        return replace(self, sections=tuple(sorted([*sections, last], key=lambda each: order.index(each.field))))


@dataclass(frozen=True)
class Layout:
    grading: Format
    comparing: Format
    verdict: re.Pattern[str]
    """Matches a cue followed by a label, in any spelling that a judge might write or copy."""
    structure: re.Pattern[str]
    """Matches the headings and markers that only the layout may write, even with backslashes in them.

    Text that has backslashes already gets one more, so that two different texts never become the same.
    """
    checking: "Layout | None" = None
    """A layout whose `grading` asks yes or no about a criterion. Without one, criteria are graded like rubrics."""

    def format(self, kind: Kind) -> Format:
        return self.grading if kind == "grading" else self.comparing

    def escape(self, text: str) -> str:
        """Add backslashes, as in Markdown, to whatever in a row's text would pass for the layout's structure."""
        return self.structure.sub(_escaped, text)

    def without_verdicts(self, critique: str) -> str:
        """Remove a critique's own verdict and any that it quotes, so that the judge has none to copy as its label.

        Reasoning tags are removed too, so that the label is never read inside an open reasoning block.
        """
        critique = self.verdict.sub("", critique)
        for marker in (self.grading.cue.strip(), self.comparing.cue.strip(), THINK.opener, THINK.closer):
            critique = critique.replace(marker, "")
        return critique.rstrip()


def _escaped(structure: re.Match[str]) -> str:
    text = structure[0]
    if _ESCAPED.search(text):
        return _ESCAPED.sub(r"\\\g<0>", text)
    return f"{text[:-1]}\\{text[-1]}"
