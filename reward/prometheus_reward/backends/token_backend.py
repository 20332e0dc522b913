"""The backend that works on token ids, and so reads the exact probability of each label."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

import numpy as np

from prometheus_reward.backends.encoding import PromptEncoder
from prometheus_reward.backends.interface import Reader, Reading
from prometheus_reward.backends.settings import Settings, default_settings, model_defaults
from prometheus_reward.engines import Engine, Request, Sample, Sampling, Scheduler, Tokens, open_cache
from prometheus_reward.errors import Failure
from prometheus_reward.prompts import Case, Renderer
from prometheus_reward.rows import Task
from prometheus_reward.runtime import Cache, Store, fits, in_batches, loop

# Below this, the ratios among the labels say nothing about what the judge thinks.
_MIN_LABEL_MASS = 1e-3
_MAX_LABEL_MASS = 1.01  # Rounding may take it a little over 1.
_MAX_TOKENS_OF_TEXT = 32
_LOWEST_LOG_PROB = -100.0  # JSON has no infinity.

Judgment = dict[str, Any]
"""A cached judgment: the critiques in `feedback`, and the labels' raw probabilities after each in `label_probs`.

With `at_conclusion`, a critique that says "the score is 3" had its probabilities read at that "3". Release 0.1.0 read
them all after the layout's cue, which is the text that announces the label, such as "[RESULT]".
"""


@dataclass(frozen=True)
class _Critique:
    text: str
    """The critique with its verdicts removed."""
    verdict: str = ""
    """The last verdict that the judge wrote."""
    has_conclusion: bool = False
    """False if the token limit cut the critique off."""


class TokenBackend:
    """A `Backend` for a model whose tokenizer we have: one in this process, or one under vLLM."""

    def __init__(self, engine: Engine, seed: int = 0, cache: Cache | None = None) -> None:
        self.engine, self.cache = engine, cache or Cache()
        self.model, self.context, self.concurrency = engine.model, engine.context, engine.concurrency
        self._seed = seed
        self._scheduler = Scheduler(engine, seed, self.cache)

    def reader(self, renderer: Renderer, settings: Settings) -> Reader:
        encoder = PromptEncoder(self.engine.tokenizer, renderer, settings)
        return _TokenReader(encoder, self.engine, self._scheduler, self.critique_sampling(settings))

    def critique_sampling(self, settings: Settings) -> Sampling:
        """Return the settings for sampling critiques, which are those of the Prometheus papers."""
        return Sampling(settings.feedbacks, settings.max_feedback_tokens, top_p=0.9, repetition_penalty=1.03)

    def stored_settings(self) -> dict[str, Any]:
        return model_defaults(self.engine.tokenizer.source)

    def default_settings(self, layout_if_unknown: str | None) -> Settings:
        return default_settings(self.model, self.engine.tokenizer, self.context, layout_if_unknown)

    async def with_stores(self, job: Store | None, shared: Store | None) -> "TokenBackend":
        return TokenBackend(self.engine, self._seed, await open_cache(self.engine, job, shared))

    def cold(self, seed: int) -> "TokenBackend":
        self.engine.forget()
        return TokenBackend(self.engine, seed)

    def share_with_other_clients(self) -> None:
        self.engine.share_with_other_clients()


class _TokenReader:
    """Samples critiques from an engine, writes the cue ("[RESULT]") after each, and reads the next label."""

    def __init__(self, encoder: PromptEncoder, engine: Engine, scheduler: Scheduler, sampling: Sampling) -> None:
        self.format = encoder.format
        self._encoder = encoder
        self._engine = engine
        self._scheduler = scheduler
        self._sampling = sampling

    async def read(self, cases: Sequence[Case]) -> list[Reading | Failure]:
        encoder, sampling = self._encoder, self._sampling
        prompts = encoder.prompts(cases)
        requests = [prompt for prompt in prompts if isinstance(prompt, Request)]
        cache_key = ["judgment", encoder.cue_ids.tolist(), encoder.label_ids, sampling if sampling.n else None]
        sampled_tokens = self._engine.room_for(sampling)
        judgments = await self._scheduler.run(requests, cache_key, sampled_tokens, self._judge, self._is_judgment)
        if sampling.n:
            judgments = await loop.gather(map(self._migrated, requests, judgments))
        readings = map(_reading, judgments)
        return [prompt if isinstance(prompt, Failure) else next(readings) for prompt in prompts]

    async def likelihoods(self, text: str, cases: Sequence[Case], before: str = "") -> list[list[float] | Failure]:
        encode = self._engine.tokenizer.encode
        whole = encode(before + text)
        # A space before the text becomes part of its first token.
        shared = len(commonprefix([encode(before).tolist(), whole[:-1].tolist()]))  # noqa: RUF071 (these aren't paths)
        start, ids = whole[:shared], whole[shared:][:_MAX_TOKENS_OF_TEXT]
        labels = list(dict.fromkeys(ids.tolist()))

        async def read_each_token(requests: list[Request]) -> list[list[float] | Failure]:
            # vLLM's own scoring of a prompt bypasses its prefix cache, so each token is read like a label.
            reads = [replace(each, tokens=each.tokens[:end]) for each in requests for end in range(-len(ids), 0)]
            all_log_probs = in_batches(await self._engine.read(reads, labels), len(ids))
            return [_token_log_probs(ids.tolist(), labels, log_probs) for log_probs in all_log_probs]

        prompts = self._encoder.prompts(cases)
        fitting = [prompt for prompt in prompts if isinstance(prompt, Request)]
        requests = [replace(prompt, tokens=np.concatenate([prompt.tokens, start, ids])) for prompt in fitting]
        is_sound = functools.partial(fits, shape=(float,) * len(ids))
        results = iter(await self._scheduler.run(requests, ["likelihood", ids.tolist()], 0, read_each_token, is_sound))
        return [prompt if isinstance(prompt, Failure) else next(results) for prompt in prompts]

    def too_long(self, cases: Sequence[Case]) -> list[Failure | None]:
        return [prompt if isinstance(prompt, Failure) else None for prompt in self._encoder.prompts(cases)]

    def task_failure(self, task: Task, answer_tokens: int) -> Failure | None:
        return self._encoder.task_failure(task, answer_tokens)

    def _is_judgment(self, stored: Any) -> bool:
        critiques = self._sampling.n
        one_read = (float,) * len(self._encoder.label_ids)
        if not fits(stored, {"feedback": (str,) * critiques, "label_probs": (one_read,) * max(1, critiques)}):
            return False
        reads = stored["label_probs"]
        return min(map(min, reads)) >= 0 and _MIN_LABEL_MASS <= max(map(sum, reads)) <= _MAX_LABEL_MASS

    async def _judge(self, requests: list[Request]) -> list[Judgment | Failure]:
        return await self._read_after(requests, await self._critiques(requests))

    async def _critiques(self, requests: list[Request]) -> list[list[_Critique] | Failure]:
        if not self._sampling.n:
            return [[] for _ in requests]
        # No stop string: the first cue may be a quotation, and a trained judge ends right after its verdict.
        all_samples = await self._engine.sample(requests, self._sampling)
        return [each if isinstance(each, Failure) else list(map(self._critique, each)) for each in all_samples]

    def _critique(self, sample: Sample) -> _Critique:
        layout = self._encoder.layout
        written = self._engine.tokenizer.decode(sample.tokens)
        verdicts = [match[0] for match in layout.verdict.finditer(written)]
        return _Critique(layout.without_verdicts(written), verdicts[-1] if verdicts else "", sample.finished)

    async def _read_after(
        self, requests: list[Request], all_critiques: list[list[_Critique] | Failure]
    ) -> list[Judgment | Failure]:
        reads = list(map(self._reads, requests, all_critiques))
        log_probs = iter(await self._engine.read(list(itertools.chain(*reads)), self._encoder.label_ids))
        return [
            _judgment(critiques, list(itertools.islice(log_probs, len(own_reads))))
            for critiques, own_reads in zip(all_critiques, reads, strict=True)
        ]

    def _reads(self, request: Request, critiques: list[_Critique] | Failure) -> list[Request]:
        """Return a request for the labels after each critique, or right after the prompt if there are no critiques."""
        if isinstance(critiques, Failure):
            return []
        reads = []
        for critique in critiques or [_Critique("")]:
            tokens = self._up_to_stated_grade(request, critique)
            if tokens is None:
                tokens = self._encoder.up_to_label(request.tokens, critique.text)
            reads.append(replace(request, tokens=tokens))
        return reads

    def _up_to_stated_grade(self, request: Request, critique: _Critique) -> Tokens | None:
        if not critique.has_conclusion:
            return None
        return self._encoder.up_to_stated_grade(request.tokens, critique.text, critique.verdict)

    async def _migrated(self, request: Request, judgment: Judgment | Failure) -> Judgment | Failure:
        """Update a judgment from release 0.1.0: keep its critiques, and read them again if one states its grade."""
        if isinstance(judgment, Failure) or judgment.get("at_conclusion"):
            return judgment
        critiques = [
            _Critique(text, verdict=self.format.labels[probs.index(max(probs))], has_conclusion=True)
            for text, probs in zip(judgment["feedback"], judgment["label_probs"], strict=True)
        ]
        if all(self._up_to_stated_grade(request, critique) is None for critique in critiques):
            return judgment

        async def read_again(requests: list[Request]) -> list[Judgment | Failure]:
            return await self._read_after(requests, [critiques for _ in requests])

        [migrated] = await self._scheduler.run([request], ["migrated", critiques], 0, read_again, self._is_judgment)
        return migrated


def _token_log_probs(ids: list[int], labels: list[int], reads: list[list[float] | Failure]) -> list[float] | Failure:
    """Return each token's log-probability, from the read of all `labels` at its position."""
    log_probs = []
    for token, read in zip(ids, reads, strict=True):
        if isinstance(read, Failure):
            return replace(read, blame="judge")
        log_probs.append(max(read[labels.index(token)], _LOWEST_LOG_PROB))
    return log_probs


def _judgment(critiques: list[_Critique] | Failure, reads: list[list[float] | Failure]) -> Judgment | Failure:
    if isinstance(critiques, Failure):
        return replace(critiques, blame="judge")
    label_probs = []
    for log_probs in reads:
        if isinstance(log_probs, Failure):
            return replace(log_probs, blame="judge")
        label_probs.append([math.exp(log_prob) for log_prob in log_probs])
    highest_mass = max(map(sum, label_probs))
    if highest_mass < _MIN_LABEL_MASS:
        return Failure(
            f"no verdict: the judge put a probability of only {highest_mass:.1e} on the labels",
            "completion",
            highest_mass,
        )
    return {"feedback": [critique.text for critique in critiques], "label_probs": label_probs, "at_conclusion": True}


def _reading(judgment: Judgment | Failure) -> Reading | Failure:
    if isinstance(judgment, Failure):
        return judgment
    masses = [sum(probs) for probs in judgment["label_probs"]]
    distributions = tuple(
        tuple(p / mass for p in probs)
        for probs, mass in zip(judgment["label_probs"], masses, strict=True)
        if mass >= _MIN_LABEL_MASS
    )
    return Reading(distributions, [text.strip() for text in judgment["feedback"]], sum(masses) / len(masses))
