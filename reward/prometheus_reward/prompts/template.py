"""From a row's texts to the token ids of the judge's prompt, within the length budget.

A prompt is a list of sections, each encoded once however many rows share it. The cuts lie between `###` and a
heading, where no tokenizer merges, so the ids are those of the whole text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from prometheus_reward.engines import Request, Tokenizer, Tokens
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.prompts import guards, wording
from prometheus_reward.rows import Task

# With less room than this for a completion, the prompt is at fault and not the completion.
MIN_ROOM = 16
# No real text has this many characters a token, so longer text is refused without encoding it.
_MAX_CHARACTERS_PER_TOKEN = 32
_RESPONSE_LAST = ["rubric", "instruction", "reference_answer", "response", "response_A", "response_B"]
_RESPONSES: dict[wording.Format, list[str]] = {"absolute": ["response"], "relative": ["response_A", "response_B"]}
_SEAM = "\x00seam\x00"


@dataclass(frozen=True)
class Frame:
    """A task's encoded sections, with None where a response goes."""

    sections: list[Tokens | None]
    room: int
    """The tokens that each response may take, heading included."""
    group: int


@dataclass(frozen=True)
class _Form:
    opening: Tokens
    fields: dict[str, str]
    closing: Tokens


class Template:
    """One format's prompts (grading or comparing) for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, format_: wording.Format, settings: Any) -> None:
        self.format = format_
        self._tokenizer, self._settings = tokenizer, settings
        self._forms = {with_reference: self._form(with_reference) for with_reference in (False, True)}
        self.cue, self.labels = _cue_and_labels(tokenizer, wording.LABELS[format_])
        self._reserved = len(self.cue) + 1 + (settings.max_feedback_tokens if settings.feedbacks else 0)
        self._heading = max(len(tokens) for tokens in self._encode(self._response_sections("")))

    def frames(self, tasks: Iterable[Task]) -> dict[Task, Frame | Failure]:
        """Each distinct task's frame, or why no completion can be judged for it."""
        texts = {task: self._shared_sections(task) for task in dict.fromkeys(tasks)}
        distinct = list({text: None for sections in texts.values() for text in sections if text is not None})
        encoded = dict(zip(distinct, self._encode(distinct), strict=True))
        return {
            task: self._frame(task, [None if text is None else encoded[text] for text in sections])
            for task, sections in texts.items()
        }

    def responses(self, answers: Iterable[str]) -> dict[str, list[Tokens]]:
        """Each distinct answer's section, for every place in which it can stand."""
        distinct = list(dict.fromkeys(answers))
        encoded = self._encode([section for answer in distinct for section in self._response_sections(answer)])
        places = len(_RESPONSES[self.format])
        return {answer: encoded[i * places : (i + 1) * places] for i, answer in enumerate(distinct)}

    def completion_room(self, frame: Frame) -> int:
        return frame.room - self._heading

    def overflow(self, frame: Frame, response: Sequence[Tokens]) -> Failure | None:
        if max(map(len, response)) <= frame.room:
            return None
        return Failure(
            f"completion too long: the budget of {self._settings.max_length} tokens leaves it "
            f"{self.completion_room(frame)}; raise max_length"
        )

    def request(self, frame: Frame, *responses: Sequence[Tokens]) -> Request:
        placed = (response[place] for place, response in enumerate(responses))
        sections = [next(placed) if section is None else section for section in frame.sections]
        return Request(np.concatenate(sections), frame.group)

    def after_critique(self, prompt: Tokens, critique: str) -> Tokens:
        """The prompt whose next token is the label."""
        tokens = self._tokenizer.encode(critique)[: self._settings.max_feedback_tokens] if critique else self.cue[:0]
        return np.concatenate([prompt, tokens, self.cue])

    def _form(self, with_reference: bool) -> _Form:
        task, *middle, feedback = wording.sections(self.format, with_reference)
        fields = {re.findall(r"\{(\w+)\}", section)[0]: section for section in middle}
        if self._settings.layout == "response-last":
            fields = {name: fields[name] for name in _RESPONSE_LAST if name in fields}
        # Training put the system text inside the user's turn; some of these templates refuse a system message.
        content = f"{wording.SYSTEM[self.format]}\n\n{task}{_SEAM}{feedback}"
        opening, seam, closing = self._tokenizer.chat([{"role": "user", "content": content}]).partition(_SEAM)
        if not seam:
            raise InputError(f"The chat template of {self._tokenizer.source} drops the user's message. Check it.")
        [closing_tokens] = self._tokenizer.encode_inner([closing], controls=True)
        return _Form(self._tokenizer.encode_opening(opening), fields, closing_tokens)

    def _shared_sections(self, task: Task) -> list[str | None]:
        values = {
            "instruction": task.instruction,
            "rubric": task.rubric.text(self.format),
            "reference_answer": task.reference or "",
        }
        return [
            section.format_map({name: guards.escape(values[name])}) if name in values else None
            for name, section in self._forms[task.reference is not None].fields.items()
        ]

    def _response_sections(self, answer: str) -> list[str]:
        escaped = guards.escape(answer)
        return [self._forms[False].fields[name].format_map({name: escaped}) for name in _RESPONSES[self.format]]

    def _encode(self, texts: Sequence[str]) -> list[Tokens]:
        limit = self._settings.max_length * _MAX_CHARACTERS_PER_TOKEN
        encoded = self._tokenizer.encode_inner([text if len(text) <= limit else "" for text in texts])
        over_budget = np.zeros(self._settings.max_length + 1, np.int32)
        return [tokens if len(text) <= limit else over_budget for text, tokens in zip(texts, encoded, strict=True)]

    def _frame(self, task: Task, middle: list[Tokens | None]) -> Frame | Failure:
        form = self._forms[task.reference is not None]
        sections = [form.opening, *middle, form.closing]
        used = sum(len(section) for section in sections if section is not None)
        # Each side of a pair gets half, so that a long opponent never costs an innocent completion.
        room = (self._settings.max_length - self._reserved - used) // len(_RESPONSES[self.format])
        if room - self._heading < MIN_ROOM:
            return Failure(
                f"prompt too long: with the rubric, the reference and {self._reserved} tokens kept for the critique "
                f"and verdict, it fills the budget of {self._settings.max_length} tokens; raise max_length"
            )
        return Frame(sections, room, xxhash.xxh3_64_intdigest(task.instruction.encode()))


def _cue_and_labels(tokenizer: Tokenizer, labels: str) -> tuple[Tokens, list[int]]:
    """The tokens between a critique and its label, and each label's token. Both depend on the context."""
    [word] = tokenizer.encode_inner(["Done"])
    verdicts = [v[len(word) :] for v in tokenizer.encode_inner([f"Done {wording.MARKER} {label}" for label in labels])]
    cue, ids = verdicts[0][:-1], [int(verdict[-1]) for verdict in verdicts]
    if len(set(ids)) < len(labels) or not all(np.array_equal(verdict[:-1], cue) for verdict in verdicts):
        raise InputError(f"The tokenizer of {tokenizer.source} has no token for each of {labels}. Use another judge.")
    return cue, ids
