"""From a task and its answers to the token ids of the judge's prompt, within the length budget.

A prompt is a list of sections, and each distinct section is encoded once however many rows share it. A layout cuts its
sections where no tokenizer merges, so the ids are those of the whole text.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from prometheus_reward.engines import MAX_CHARACTERS_PER_TOKEN, Request, Tokenizer, Tokens
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.prompts.layout import Kind, Layout
from prometheus_reward.prompts.transcript import transcript
from prometheus_reward.rows import Conversation, Task
from prometheus_reward.runtime import short_digest

# With less room than this for an answer, the task is at fault and not the answer.
_MIN_ROOM = 16
_SECTIONS_GO_HERE = "\x00seam\x00"


@dataclass(frozen=True)
class Case:
    """What the judge is asked about: one answer to grade, or two to compare."""

    task: Task
    answers: tuple[Conversation, ...]


@dataclass(frozen=True)
class Misfit:
    """Why a case is over the length budget."""

    task_error: str | None = None
    """Set if the task leaves no room for any answer."""
    answer_error: str | None = None

    @property
    def message(self) -> str:
        return self.task_error or self.answer_error or ""


@dataclass(frozen=True)
class _Frame:
    """A task's encoded sections, with None where an answer goes."""

    sections: list[Tokens | None]
    room: int
    """The tokens that each answer's section may take, heading included."""
    group: int


class Template:
    """One format's prompts for one tokenizer. ConnectedJudge, SFT and distillation all get theirs from `prompts`.

    `max_length` is the budget for a whole judgment, of which `critique_tokens` are kept for the critique.
    """

    def __init__(self, tokenizer: Tokenizer, layout: Layout, kind: Kind, max_length: int, critique_tokens: int) -> None:
        self.layout = layout
        self.format = layout.format(kind)
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._critique_tokens = critique_tokens
        self._opening, self._closing = self._encode_ends(self.format.opening)
        self._opening_with_reference, _ = self._encode_ends(self.format.opening_with_reference)
        self.cue_ids, self.label_ids = self._encode_cue_and_labels()
        self._reserved = critique_tokens + len(self.cue_ids) + 1
        self._answer_heading = max(map(len, self._encode(self._answer_sections(Conversation(()))).values()))

    def prompts(self, cases: Sequence[Case]) -> list[Request | Misfit]:
        """Each case's prompt up to where the critique starts, or why it doesn't fit. Nothing is truncated."""
        frames = self._frames(case.task for case in cases)
        answers = self._encode_answers(answer for case in cases for answer in case.answers)
        return [self._fill(frames[case.task], [answers[answer] for answer in case.answers]) for case in cases]

    def up_to_label(self, prompt: Tokens, critique: str = "") -> Tokens:
        """The prompt, the critique and the cue, so that the next token is the label."""
        if not critique:
            return np.concatenate([prompt, self.cue_ids])
        return np.concatenate([prompt, self._tokenizer.encode(critique)[: self._critique_tokens], self.cue_ids])

    def room_for_answer(self, task: Task) -> int | Failure:
        """The tokens that the task leaves to each answer."""
        frame = self._frames([task])[task]
        if isinstance(frame, Misfit):
            return Failure(frame.message)
        return frame.room - self._answer_heading

    def _fill(self, frame: _Frame | Misfit, answers: list[list[Tokens]]) -> Request | Misfit:
        """`answers` has each answer's section as encoded for each place, so that one fits in both orders or in none."""
        if isinstance(frame, Misfit):
            return frame
        if any(len(section) > frame.room for places in answers for section in places):
            return Misfit(
                answer_error=f"completion too long: the budget of {self._max_length} tokens leaves it "
                f"{frame.room - self._answer_heading}; raise max_length"
            )
        placed = (places[place] for place, places in enumerate(answers))
        sections = [next(placed) if section is None else section for section in frame.sections]
        return Request(np.concatenate(sections), frame.group)

    def _frames(self, tasks: Iterable[Task]) -> dict[Task, _Frame | Misfit]:
        sections = {task: self._task_sections(task) for task in dict.fromkeys(tasks)}
        encoded = self._encode(text for texts in sections.values() for text in texts if text is not None)
        return {
            task: self._frame(task, [None if text is None else encoded[text] for text in texts])
            for task, texts in sections.items()
        }

    def _frame(self, task: Task, middle: list[Tokens | None]) -> _Frame | Misfit:
        opening = self._opening if task.reference is None else self._opening_with_reference
        sections = [opening, *middle, self._closing]
        used = sum(len(section) for section in sections if section is not None)
        # Each side of a pair gets half, so that a long opponent never makes a short answer fail.
        room = (self._max_length - self._reserved - used) // len(self.format.answer_sections)
        if room - self._answer_heading < _MIN_ROOM:
            return Misfit(
                task_error=f"prompt too long: with the rubric, the reference and {self._reserved} tokens kept for the "
                f"critique and verdict, it fills the budget of {self._max_length} tokens; raise max_length"
            )
        return _Frame(sections, room, group=short_digest(task.prompt.text.encode()))

    def _task_sections(self, task: Task) -> list[str | None]:
        """The text of each section, with None where an answer goes."""
        texts = self.format.task_texts(task)
        sections: list[str | None] = []
        for section in self.format.sections:
            if section.field == "answer":
                sections.append(None)
            elif (text := texts[section.field]) is not None:
                sections.append(section.around(self.layout.escape(text)))
        return sections

    def _answer_sections(self, answer: Conversation) -> list[str]:
        """The answer's section in each place where it can stand."""
        escaped = self.layout.escape(transcript(answer, "assistant"))
        return [section.around(escaped) for section in self.format.answer_sections]

    def _encode_answers(self, answers: Iterable[Conversation]) -> dict[Conversation, list[Tokens]]:
        sections = {answer: self._answer_sections(answer) for answer in dict.fromkeys(answers)}
        encoded = self._encode(text for texts in sections.values() for text in texts)
        return {answer: [encoded[text] for text in texts] for answer, texts in sections.items()}

    def _encode(self, sections: Iterable[str]) -> dict[str, Tokens]:
        """Each distinct section's tokens. One that can't possibly fit gets a stand-in that is over the budget too."""
        encoded = dict.fromkeys(sections, np.zeros(self._max_length + 1, np.int32))
        plausible = [text for text in encoded if len(text) <= self._max_length * MAX_CHARACTERS_PER_TOKEN]
        encoded.update(zip(plausible, self._tokenizer.encode_inner(plausible), strict=True))
        return encoded

    def _encode_ends(self, opening: str) -> tuple[Tokens, Tokens]:
        """What stands before and after the sections, the chat template's own tokens included."""
        # Training put the system text inside the user's turn, and some of these templates refuse a system message.
        content = f"{self.format.system}\n\n{opening}{_SECTIONS_GO_HERE}{self.format.closing}"
        chat = self._tokenizer.chat([{"role": "user", "content": content}])
        before, found, after = chat.partition(_SECTIONS_GO_HERE)
        if not found:
            raise InputError(f"The chat template of {self._tokenizer.source} drops the user's message. Check it.")
        [closing] = self._tokenizer.encode_inner([after], controls=True)
        return self._tokenizer.encode_opening(before), closing

    def _encode_cue_and_labels(self) -> tuple[Tokens, list[int]]:
        """Both depend on what precedes them, so they are encoded after a word, as after a critique."""
        labels = self.format.labels
        word, *sentences = self._tokenizer.encode_inner(["Done", *(f"Done {self.layout.cue} {x}" for x in labels)])
        cues = [sentence[len(word) : -1] for sentence in sentences]
        label_ids = [int(sentence[-1]) for sentence in sentences]
        if len(set(label_ids)) < len(labels) or not all(np.array_equal(cue, cues[0]) for cue in cues):
            raise InputError(
                f"The tokenizer of {self._tokenizer.source} has no token for each of {', '.join(labels)}. "
                "Use another judge."
            )
        return cues[0], label_ids
