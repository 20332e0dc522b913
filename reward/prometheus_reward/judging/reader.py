"""Reading the judge's distribution over the labels for a case. Only this module of the folder handles token ids."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from prometheus_reward.engines import Engine, Request, Sampling, Scheduler
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case, Format, Misfit, Template
from prometheus_reward.rows import Task
from prometheus_reward.runtime import fits

# Below this, the ratios among the labels say nothing about what the judge thinks.
MIN_LABEL_MASS = 1e-3
_MAX_LABEL_MASS = 1.01  # Rounding may take it a little over 1.

Judgment = dict[str, Any]
"""What the cache keeps: the critiques in `feedback`, and the labels' raw probabilities after each in `label_probs`."""


@dataclass(frozen=True)
class Reading:
    distributions: tuple[tuple[float, ...], ...]
    """Over the labels, after each critique that could be read."""
    critiques: list[str]
    label_mass: float

    @property
    def probs(self) -> tuple[float, ...]:
        """The mean distribution."""
        return tuple(sum(column) / len(self.distributions) for column in zip(*self.distributions, strict=True))


class Reader(Protocol):
    """A judge that can be asked in one format."""

    format: Format

    async def read(self, cases: Sequence[Case]) -> list[Reading | Misfit | Failure]:
        """The distribution over the format's labels for each case, or why there is none."""

    def misfits(self, cases: Sequence[Case]) -> list[Misfit | None]:
        """Which cases are too long to read, without asking the judge."""

    def room_for_answer(self, task: Task) -> int | Failure:
        """The tokens that the task leaves to each answer."""


class TokenReader:
    """Samples critiques from an engine, writes the cue after each, and reads the labels' probabilities there."""

    def __init__(self, template: Template, engine: Engine, scheduler: Scheduler, sampling: Sampling) -> None:
        self.format = template.format
        self._template = template
        self._engine = engine
        self._scheduler = scheduler
        self._sampling = sampling

    async def read(self, cases: Sequence[Case]) -> list[Reading | Misfit | Failure]:
        template, sampling = self._template, self._sampling
        prompts = template.prompts(cases)
        requests = [prompt for prompt in prompts if isinstance(prompt, Request)]
        settings = ["judgment", template.cue_ids.tolist(), template.label_ids, sampling if sampling.n else None]
        sampled_tokens = sampling.n * sampling.max_tokens
        judgments = await self._scheduler.run(requests, settings, sampled_tokens, self._judge, self._is_judgment)
        readings = map(_reading, judgments)
        return [prompt if isinstance(prompt, Misfit) else next(readings) for prompt in prompts]

    def misfits(self, cases: Sequence[Case]) -> list[Misfit | None]:
        return [prompt if isinstance(prompt, Misfit) else None for prompt in self._template.prompts(cases)]

    def room_for_answer(self, task: Task) -> int | Failure:
        return self._template.room_for_answer(task)

    def _is_judgment(self, stored: Any) -> bool:
        critiques = self._sampling.n
        one_read = (float,) * len(self._template.label_ids)
        if not fits(stored, {"feedback": (str,) * critiques, "label_probs": (one_read,) * max(1, critiques)}):
            return False
        reads = stored["label_probs"]
        return min(map(min, reads)) >= 0 and MIN_LABEL_MASS <= max(map(sum, reads)) <= _MAX_LABEL_MASS

    async def _judge(self, requests: list[Request]) -> list[Judgment | Failure]:
        all_critiques = await self._critiques(requests)
        reads = list(map(self._reads, requests, all_critiques))
        log_probs = iter(await self._engine.read(list(itertools.chain(*reads)), self._template.label_ids))
        return [
            _judgment(critiques, list(itertools.islice(log_probs, len(own_reads))))
            for critiques, own_reads in zip(all_critiques, reads, strict=True)
        ]

    async def _critiques(self, requests: list[Request]) -> list[list[str] | Failure]:
        if not self._sampling.n:
            return [[] for _ in requests]
        critiques: list[list[str] | Failure] = []
        # No stop string: the first cue may be a quotation, and a trained judge ends right after its verdict.
        for samples in await self._engine.sample(requests, self._sampling):
            if isinstance(samples, Failure):
                critiques.append(samples)
            else:
                texts = [self._engine.tokenizer.decode(sample.tokens) for sample in samples]
                critiques.append([self._template.layout.without_verdicts(text) for text in texts])
        return critiques

    def _reads(self, request: Request, critiques: list[str] | Failure) -> list[Request]:
        """A read after each critique. Without critiques, one read right after the prompt."""
        if isinstance(critiques, Failure):
            return []
        return [replace(request, tokens=self._template.up_to_label(request.tokens, text)) for text in critiques or [""]]


def _judgment(critiques: list[str] | Failure, reads: list[list[float] | Failure]) -> Judgment | Failure:
    if isinstance(critiques, Failure):
        return replace(critiques, engines_fault=True)
    label_probs = []
    for log_probs in reads:
        if isinstance(log_probs, Failure):
            return replace(log_probs, engines_fault=True)
        label_probs.append([math.exp(log_prob) for log_prob in log_probs])
    highest_mass = max(map(sum, label_probs))
    if highest_mass < MIN_LABEL_MASS:
        return Failure(
            f"no verdict: the judge put a probability of only {highest_mass:.1e} on the labels", highest_mass
        )
    return {"feedback": critiques, "label_probs": label_probs}


def _reading(judgment: Judgment | Failure) -> Reading | Failure:
    if isinstance(judgment, Failure):
        return judgment
    masses = [sum(probs) for probs in judgment["label_probs"]]
    distributions = tuple(
        tuple(p / mass for p in probs)
        for probs, mass in zip(judgment["label_probs"], masses, strict=True)
        if mass >= MIN_LABEL_MASS
    )
    return Reading(distributions, [text.strip() for text in judgment["feedback"]], sum(masses) / len(masses))
