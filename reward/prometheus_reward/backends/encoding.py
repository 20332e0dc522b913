"""Encoding a task and its answers as the token ids of the judge's prompt, in its chat template and within `max_length`.

A prompt is a list of sections, and each distinct section is encoded once however many rows share it. A layout cuts its
sections where no tokenizer merges, so the ids are those of the whole text.
"""

import contextlib
import datetime
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jinja2
import numpy as np

from prometheus_reward.backends.settings import Settings
from prometheus_reward.engines import MAX_CHARACTERS_PER_TOKEN, Request, Tokenizer, Tokens, clock_stopped_at
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.prompts import Case, Kind, Renderer, end_of_stated_grade, load_layout
from prometheus_reward.rows import Conversation, Message, Task, markup_at_start, markup_left_open
from prometheus_reward.runtime import short_digest

# If fewer tokens than this are left for an answer, the task is at fault and not the answer.
_MIN_ANSWER_TOKENS = 16
_SECTIONS_GO_HERE = "\x00seam\x00"
_THINKING_OFF = {"enable_thinking": False, "thinking": False}
_FIXED_CLOCK = clock_stopped_at(datetime.datetime(2026, 1, 1))
_REPLY = "PROBE-OF-REPLY"


@dataclass(frozen=True)
class _Frame:
    """A task's encoded sections, with None where an answer goes."""

    sections: list[Tokens | None]
    answer_limit: int
    """The most tokens that each answer's section may take, heading included."""
    group: int


class PromptEncoder:
    """Encodes one format's prompts for one tokenizer. Judging, SFT and distillation all get theirs from `prompts`."""

    def __init__(self, tokenizer: Tokenizer, renderer: Renderer, settings: Settings) -> None:
        self.layout, self.format = renderer.layout, renderer.format
        self._renderer = renderer
        self._tokenizer = tokenizer
        self._max_length = settings.max_length
        self._critique_tokens = settings.max_feedback_tokens if settings.feedbacks else 0
        self._cue_starts_line = not self.format.cue[0].isspace()
        self._opening, self._closing = self._encode_ends(with_reference=False)
        self._opening_with_reference, _ = self._encode_ends(with_reference=True)
        self.cue_ids, self.label_ids = self._encode_cue_and_labels()
        self._reserved = self._critique_tokens + len(self.cue_ids) + 1
        self._answer_heading = max(map(len, self._encode(self._renderer.answer_sections(Conversation(()))).values()))

    def prompts(self, cases: Sequence[Case]) -> list[Request | Failure]:
        """Return each case's prompt up to where the critique starts, or why it doesn't fit. Nothing is truncated."""
        frames = self._frames(case.task for case in cases)
        answers = self._encode_answers(answer for case in cases for answer in case.answers)
        return [self._fill(frames[case.task], [answers[each] for each in case.answers], case.group) for case in cases]

    def up_to_label(self, prompt: Tokens, critique: str = "") -> Tokens:
        """Return the prompt, the critique and the cue, so that the next token is the label."""
        if not critique:
            return np.concatenate([prompt, self.cue_ids])
        if self._cue_starts_line:
            critique += "\n"
        return np.concatenate([prompt, self._tokenizer.encode(critique)[: self._critique_tokens], self.cue_ids])

    def up_to_stated_grade(self, prompt: Tokens, critique: str, verdict: str) -> Tokens | None:
        """Return the prompt and the critique up to where its conclusion states its grade, or None if it states none.

        The labels are read there, because afterwards the judge only copies its own label and is all but certain of it.
        """
        labels = self.format.labels
        if self._renderer.kind != "grading" or not end_of_stated_grade(critique, labels, verdict, row_text=""):
            return None
        row_text = self._tokenizer.decode(prompt.tolist()).replace(self.format.opening_with_reference, "")
        end = end_of_stated_grade(critique, labels, verdict, row_text)
        if end is None:
            return None
        *before, label = self._tokenizer.encode(critique[:end])
        # In the middle of a sentence, the label may be encoded as another token.
        if label not in self.label_ids or len(before) > self._critique_tokens:
            return None
        return np.concatenate([prompt, before], dtype=np.int32)

    def task_failure(self, task: Task, answer_tokens: int) -> Failure | None:
        """Return why an answer of that many tokens can't fit in `max_length` with this task, or None if it can."""
        frame = self._frames([task])[task]
        if isinstance(frame, Failure):
            return frame
        if frame.answer_limit - self._answer_heading < answer_tokens:
            return Failure(
                f"the judge's max_length of {self._max_length} tokens has no room for a completion of {answer_tokens}, "
                "which would get the lowest reward; raise the judge's max_length or lower max_completion_length"
            )
        return None

    def _fill(self, frame: _Frame | Failure, answers: list[list[Tokens]], group: int | None) -> Request | Failure:
        """Put the answers in the frame. Each comes encoded for every place, so it fits in both orders or in none."""
        if isinstance(frame, Failure):
            return frame
        if any(len(section) > frame.answer_limit for places in answers for section in places):
            return Failure(
                f"completion too long: a max_length of {self._max_length} tokens leaves it "
                f"{frame.answer_limit - self._answer_heading}; raise max_length",
                blame="completion",
            )
        placed = (places[place] for place, places in enumerate(answers))
        sections = [next(placed) if section is None else section for section in frame.sections]
        return Request(np.concatenate(sections), frame.group if group is None else group)

    def _frames(self, tasks: Iterable[Task]) -> dict[Task, _Frame | Failure]:
        sections = {task: self._renderer.task_sections(task) for task in dict.fromkeys(tasks)}
        encoded = self._encode(text for texts in sections.values() for text in texts if text is not None)
        return {
            task: self._frame(task, [None if text is None else encoded[text] for text in texts])
            for task, texts in sections.items()
        }

    def _frame(self, task: Task, middle: list[Tokens | None]) -> _Frame | Failure:
        opening = self._opening if task.reference is None else self._opening_with_reference
        sections = [opening, *middle, self._closing]
        used = sum(len(section) for section in sections if section is not None)
        # Each side of a pair gets half, so that a long opponent never makes a short answer fail.
        answer_limit = (self._max_length - self._reserved - used) // len(self.format.answer_sections)
        if answer_limit - self._answer_heading < _MIN_ANSWER_TOKENS:
            return Failure(
                f"prompt too long: with the rubric, the reference and {self._reserved} tokens kept for the "
                f"critique and verdict, it fills a max_length of {self._max_length} tokens; raise max_length"
            )
        return _Frame(sections, answer_limit, group=short_digest(task.prompt.text.encode()))

    def _encode_answers(self, answers: Iterable[Conversation]) -> dict[Conversation, list[Tokens]]:
        sections = {answer: self._renderer.answer_sections(answer) for answer in dict.fromkeys(answers)}
        encoded = self._encode(text for texts in sections.values() for text in texts)
        return {answer: [encoded[text] for text in texts] for answer, texts in sections.items()}

    def _encode(self, sections: Iterable[str]) -> dict[str, Tokens]:
        """Return each distinct section's tokens. One that is far too long gets a stand-in that is too long as well."""
        encoded = dict.fromkeys(sections, np.zeros(self._max_length + 1, np.int32))
        plausible = [text for text in encoded if len(text) <= self._max_length * MAX_CHARACTERS_PER_TOKEN]
        for text, tokens in zip(plausible, self._tokenizer.encode_inner(list(map(_continued, plausible))), strict=True):
            encoded[text] = _without_continuation(text, tokens)
        return encoded

    def _encode_ends(self, with_reference: bool) -> tuple[Tokens, Tokens]:
        """Return the tokens before and after the sections, including those of the chat template."""
        messages = self._renderer.messages_around([_SECTIONS_GO_HERE], with_reference)
        before, _, after = as_chat(self._tokenizer, messages).partition(_SECTIONS_GO_HERE)
        [closing] = self._tokenizer.encode_inner([after], controls=True)
        return _without_continuation(before, self._tokenizer.encode_opening(_continued(before))), closing

    def _encode_cue_and_labels(self) -> tuple[Tokens, list[int]]:
        """Return the cue's tokens and each label's first token, encoded as after a critique, since context matters."""
        labels = self.format.labels
        critique = "" if self._cue_starts_line else "Done"
        start, *endings = self._tokenizer.encode_inner([critique, *(f"{critique}{self.format.cue}{x}" for x in labels)])
        columns = list(zip(*endings, strict=False))
        place = next((i for i, column in enumerate(columns) if len(set(column)) > 1), -1)
        label_ids = [int(token) for token in columns[place]]
        if len(set(label_ids)) < len(labels) or not all(self._tokenizer.decode([i]).strip() for i in label_ids):
            raise InputError(
                f"The tokenizer of {self._tokenizer.source} gives the labels {', '.join(labels)} no first token of "
                "their own. Use other labels in a layout file, or another judge."
            )
        return endings[0][len(start) : place], label_ids


def encoder_for(settings: Settings, tokenizer: Tokenizer, kind: Kind) -> PromptEncoder:
    return PromptEncoder(tokenizer, Renderer(load_layout(settings.layout), kind), settings)


def as_chat(tokenizer: Tokenizer, messages: list[Message]) -> str:
    """Return the messages in the chat template, and all that it writes before the first word of the judge's answer."""
    return tokenizer.cache.get(["as chat", messages], lambda: _as_chat(tokenizer, messages))


def _as_chat(tokenizer: Tokenizer, given: list[Message]) -> str:
    text = given[-1]["content"]
    for content in (text, [{"type": "text", "text": text}]):  # The templates of some vision models take only parts.
        messages: list[Message] = [*given[:-1], {"role": "user", "content": content}]
        try:
            prompt = _render(tokenizer, messages)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template of {tokenizer.source} refuses the judge's prompt: {error}") from error
        if text.strip() in prompt:
            return prompt + _before_answer(tokenizer, messages, prompt)
    raise InputError(f"The chat template of {tokenizer.source} drops the user's message. Check it.")


def _before_answer(tokenizer: Tokenizer, messages: list[Message], prompt: str) -> str:
    """Return the text that skips the reasoning, for a template that can't switch it off."""
    if markup := markup_left_open(prompt):
        return f"\n{markup.closer}\n\n" if prompt.endswith("\n") else markup.closer

    # Some models write in channels, and name the answer's channel first. Rendering a finished reply shows how.
    with contextlib.suppress(jinja2.TemplateError, TypeError):
        finished = _render(tokenizer, [*messages, {"role": "assistant", "content": _REPLY}])
        header = re.match(rf"{re.escape(prompt)}(.*?){_REPLY}", finished, re.DOTALL)
        if header and markup_at_start(header[1]):
            return header[1]
    return ""


def _render(tokenizer: Tokenizer, messages: list[Message]) -> str:
    return tokenizer.chat(messages, _FIXED_CLOCK, **_THINKING_OFF)


def _continued(text: str) -> str:
    """Add a letter in place of what follows, since some tokenizers merge line breaks only at the very end of a text."""
    return f"{text}A" if text.endswith("\n") else text


def _without_continuation(text: str, tokens: Tokens) -> Tokens:
    return tokens[:-1] if text.endswith("\n") else tokens
