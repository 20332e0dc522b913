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
    """One text of the row, between our own words.

    Sections are encoded one by one, so `before` must start a line, or elsewhere where no tokenizer merges.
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
    """In the order shown. The reference's is left out of a row that has none."""
    closing: str
    rubric: str
    """The wording of a rubric's `{criteria}`."""
    rubric_with_scores: str
    """The same for a rubric that also describes each grade, in `{scores[0]}` to `{scores[4]}`."""
    cue: str
    """What stands between the critique and the label, spaces included. Without a space in front, it starts a line."""
    labels: tuple[str, ...]
    """What the judge may write after the cue."""
    values: tuple[float, ...]
    """What each label is worth: a grade, or the probability that the first answer is the better."""
    system: str = ""
    """Stands before the opening, inside the user's turn, as in Prometheus's training."""
    system_message: str | None = None

    @property
    def answer_sections(self) -> list[Section]:
        return [section for section in self.sections if section.field == "answer"]

    @property
    def lowest(self) -> tuple[float, ...]:
        """The distribution that is certain of the lowest value."""
        return tuple(float(value == min(self.values)) for value in self.values)

    def expected_value(self, probs: tuple[float, ...]) -> float:
        return sum(p * value for p, value in zip(probs, self.values, strict=True))

    def rubric_text(self, rubric: Rubric) -> str:
        wording = self.rubric if rubric.scores is None else self.rubric_with_scores
        return wording.format(criteria=rubric.criteria, scores=rubric.scores)

    def task_texts(self, task: Task) -> dict[Field, str | None]:
        """What goes into the sections that a group shares."""
        return {
            "prompt": transcript(task.prompt, "user"),
            "rubric": self.rubric_text(task.single_rubric),
            "reference": None if task.reference is None else transcript(task.reference, "assistant"),
            "nothing": "",
        }

    def with_answers_last(self) -> "Format":
        """The same sections, with those first that a prompt's completions share."""
        order = ["nothing", "rubric", "prompt", "reference", "answer"]
        *sections, last = self.sections
        if not self.closing:  # It ended the prompt, and may no longer.
            last = replace(last, after=f"{last.after}\n\n")
        return replace(self, sections=tuple(sorted([*sections, last], key=lambda each: order.index(each.field))))


@dataclass(frozen=True)
class Layout:
    grading: Format
    comparing: Format
    verdict: re.Pattern[str]
    """A cue followed by a label, in any spelling that a judge might write or copy."""
    structure: re.Pattern[str]
    """The headings and markers that only we may write, also with backslashes in them.

    Those get one more, so that two different texts never become the same.
    """
    checking: "Layout | None" = None
    """For a checklist's criteria: a layout whose `grading` asks yes or no. Without it, they are graded like rubrics."""

    def format(self, kind: Kind) -> Format:
        return self.grading if kind == "grading" else self.comparing

    def escape(self, text: str) -> str:
        """Backslash whatever in a row's text would pass for our structure, as Markdown would."""
        return self.structure.sub(_escaped, text)

    def without_verdicts(self, critique: str) -> str:
        """The critique less its own verdict and any that it quotes, so that the read after it has none to copy.

        A judge that reasons unasked loses its tags too, so that the read is never inside an open block.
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
