"""Asking a teacher model for text in a given form, a bounded number of times."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prometheus_reward.engines import Sampler
from prometheus_reward.errors import Failure
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question[T]:
    prompt: str
    parse: Callable[[str], T | None]
    """Reads the teacher's reply, and returns None if it isn't in the form asked for."""


class Teacher:
    """A model that is asked until its reply is usable. It counts retries and drops by stage, and failures by cause."""

    def __init__(self, sampler: Sampler, attempts: int) -> None:
        self._sampler = sampler
        self._attempts = attempts
        self.retried: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self.causes: Counter[str] = Counter()

    def ask[T](self, stage: str, questions: Sequence[Question[T]], batch: int = 0) -> list[T | None]:
        """Return the replies, with None where none was usable. Equal prompts get equal ones unless `batch` differs."""
        replies: list[T | None] = [None] * len(questions)
        for attempt in range(self._attempts):
            unanswered = [i for i, reply in enumerate(replies) if reply is None]
            if not unanswered:
                break
            logger.info("%s: %d to write", stage, len(unanswered))
            if attempt > 0:
                self.retried[stage] += len(unanswered)
            rows = [{"prompt": questions[i].prompt} for i in unanswered]
            samples = loop.run(self._sampler.sample(rows, batch * self._attempts + attempt))
            for i, sample in zip(unanswered, samples, strict=True):
                if isinstance(sample, Failure):
                    self.causes[sample.message] += 1
                elif not sample.completions[0].finished:
                    self.causes["cut off at max_tokens"] += 1
                else:
                    replies[i] = self._parse(questions[i], sample.completions[0].answer.text)
        self.drop(stage, replies.count(None))
        return replies

    def drop(self, what: str, count: int) -> None:
        if count > 0:
            self.dropped[what] += count

    def _parse[T](self, question: Question[T], answer: str) -> T | None:
        text = answer.strip()
        reply = question.parse(text) if text else None
        if reply is None:
            self.causes["not in the form asked for"] += 1
        return reply
