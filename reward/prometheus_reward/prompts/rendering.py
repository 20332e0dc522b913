"""Turning a task and its answers into the messages that the judge is sent. Nothing here deals with tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_reward.prompts.layout import Format, Kind, Layout
from prometheus_reward.prompts.transcript import transcript
from prometheus_reward.rows import Conversation, Message, Task


@dataclass(frozen=True)
class Case:
    """What the judge is asked about: one answer to grade, or two to compare."""

    task: Task
    answers: tuple[Conversation, ...]
    group: int | None = None
    """Cases of one group are served together. By default, a group is the cases of one prompt."""


@dataclass(frozen=True)
class Renderer:
    """Sets a row's texts into a layout, escaped so that they can't pass for the layout's own headings.

    `messages` gives a whole prompt. The other methods give its parts, so that rows can share the work of encoding them.
    """

    layout: Layout
    kind: Kind

    @property
    def format(self) -> Format:
        return self.layout.format(self.kind)

    def messages(self, case: Case) -> list[Message]:
        answers = (self.answer_sections(answer)[place] for place, answer in enumerate(case.answers))
        sections = [next(answers) if text is None else text for text in self.task_sections(case.task)]
        return self.messages_around(sections, with_reference=case.task.reference is not None)

    def messages_around(self, sections: Sequence[str], with_reference: bool) -> list[Message]:
        """Put the layout's fixed wording before and after the sections."""
        format_ = self.format
        system = f"{format_.system}\n\n" if format_.system else ""
        opening = format_.opening_with_reference if with_reference else format_.opening
        messages: list[Message] = [{"role": "user", "content": "".join([system, opening, *sections, format_.closing])}]
        if format_.system_message is not None:
            messages.insert(0, {"role": "system", "content": format_.system_message})
        return messages

    def task_sections(self, task: Task) -> list[str | None]:
        """Return the text of each section, with None where an answer goes."""
        texts = self.format.task_texts(task)
        sections: list[str | None] = []
        for section in self.format.sections:
            if section.field == "answer":
                sections.append(None)
            elif (text := texts[section.field]) is not None:
                sections.append(section.around(self.layout.escape(text)))
        return sections

    def answer_sections(self, answer: Conversation) -> list[str]:
        """Return the answer's section for each place where it can stand."""
        escaped = self.layout.escape(transcript(answer, "assistant"))
        return [section.around(escaped) for section in self.format.answer_sections]
