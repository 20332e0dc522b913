"""From the judge's prompts to distributions over the labels: sample critiques, then read after each."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from prometheus_reward.engines import Engine, Memo, Request, Sampling
from prometheus_reward.errors import Failure
from prometheus_reward.judging.settings import Settings
from prometheus_reward.prompts import Template, guards

# Below this, the ratios among the labels say nothing about what the judge thinks.
MIN_LABEL_MASS = 1e-3


@dataclass(frozen=True)
class Reading:
    reads: tuple[tuple[float, ...], ...]
    """The distribution over the labels after each critique that could be read."""
    feedback: list[str]
    label_mass: float

    @property
    def probs(self) -> tuple[float, ...]:
        return tuple(sum(column) / len(self.reads) for column in zip(*self.reads, strict=True))


class Reader:
    def __init__(self, engine: Engine, memo: Memo, settings: Settings) -> None:
        self._engine, self._memo = engine, memo
        # The papers' sampling settings.
        self.sampling = Sampling(settings.feedbacks, settings.max_feedback_tokens, top_p=0.9, repetition_penalty=1.03)

    async def read(self, template: Template, requests: Sequence[Request]) -> list[Reading | Failure]:
        sampling = self.sampling
        settings = ["judgment", template.cue.tolist(), template.labels, sampling if sampling.n else None]
        stored = await self._memo.run(
            requests, settings, sampling.n * sampling.max_tokens, functools.partial(self._judge, template)
        )
        return [each if isinstance(each, Failure) else _reading(**each) for each in stored]

    async def _judge(self, template: Template, requests: list[Request]) -> list[dict[str, Any] | Failure]:
        critiques = await self._critiques(requests)
        reads = [
            [replace(request, tokens=template.after_critique(request.tokens, text)) for text in texts or [""]]
            if not isinstance(texts, Failure)
            else []
            for request, texts in zip(requests, critiques, strict=True)
        ]
        answers = iter(await self._engine.read(list(itertools.chain(*reads)), template.labels))
        return [
            texts if isinstance(texts, Failure) else _judgment(texts, list(itertools.islice(answers, len(row))))
            for texts, row in zip(critiques, reads, strict=True)
        ]

    async def _critiques(self, requests: list[Request]) -> list[list[str] | Failure]:
        if not self.sampling.n:
            return [[] for _ in requests]
        # No stop string: the first marker may be a quotation, and a trained judge ends right after its verdict.
        decode = self._engine.tokenizer.decode
        return [
            samples if isinstance(samples, Failure) else [guards.without_verdicts(decode(s.tokens)) for s in samples]
            for samples in await self._engine.sample(requests, self.sampling)
        ]


def _judgment(feedback: list[str], answers: list[list[float] | Failure]) -> dict[str, Any] | Failure:
    """What the cache keeps: the critiques, and the labels' raw probabilities after each."""
    label_probs = []
    for answer in answers:
        if isinstance(answer, Failure):
            return answer
        label_probs.append([math.exp(log_prob) for log_prob in answer])
    if (mass := max(map(sum, label_probs))) < MIN_LABEL_MASS:
        return Failure(f"no verdict: the judge put a probability of only {mass:.1e} on the labels", mass)
    return {"feedback": feedback, "label_probs": label_probs}


def _reading(feedback: list[str], label_probs: list[list[float]]) -> Reading:
    masses = [sum(probs) for probs in label_probs]
    reads = tuple(
        tuple(p / mass for p in probs)
        for probs, mass in zip(label_probs, masses, strict=True)
        if mass >= MIN_LABEL_MASS
    )
    return Reading(reads, [text.strip() for text in feedback], sum(masses) / len(masses))
