"""Asking a teacher model for text in a given form, a bounded number of times."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from prometheus_reward.engines import Sampler
from prometheus_reward.errors import Failure
from prometheus_reward.rows import Text, answer_text
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Question(Generic[T]):
    prompt: Text
    parse: Callable[[str], T | None]
    """None for text that isn't in the form asked for."""


class Teacher:
    def __init__(self, sampler: Sampler, attempts: int) -> None:
        self._sampler, self._attempts = sampler, attempts
        self.retried: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.causes: Counter[str] = Counter()

    def ask(self, stage: str, questions: Sequence[Question[T]], batch: int = 0) -> list[T | None]:
        """None where no attempt gave usable text. Equal prompts get equal answers unless `batch` differs."""
        answers: list[T | None] = [None] * len(questions)
        for attempt in range(self._attempts):
            if not (open_ := [i for i, answer in enumerate(answers) if answer is None]):
                break
            logger.info("%s: %d to write", stage, len(open_))
            self.retried[stage] += len(open_) * bool(attempt)
            sampled = loop.run(
                self._sampler.sample([questions[i].prompt for i in open_], batch * self._attempts + attempt)
            )
            for i, each in zip(open_, sampled, strict=True):
                if isinstance(each, Failure):
                    self.causes[each.message] += 1
                elif not each.finished[0]:
                    self.causes["cut off at max_tokens"] += 1
                else:
                    text = answer_text(each.texts[0]).strip()
                    answers[i] = questions[i].parse(text) if text else None
                    self.causes.update(["not in the form asked for"] * (answers[i] is None))
        self.dropped[stage] += answers.count(None)
        return answers
