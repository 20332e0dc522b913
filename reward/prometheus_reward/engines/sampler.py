"""Sampling completions from a policy, with the same engines, batching and cache that the judge uses."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import jinja2

from prometheus_reward.engines.completions import Completion, CompletionReader, PolicyPrompt
from prometheus_reward.engines.identity import open_cache
from prometheus_reward.engines.protocol import Engine, Request, Sampling, Source
from prometheus_reward.engines.scheduler import Scheduler
from prometheus_reward.engines.tokenizer import MAX_CHARACTERS_PER_TOKEN, TEMPLATE_CLOCK
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import checked, read_prompt
from prometheus_reward.runtime import Store, fits, key_of, loop, short_digest

POLICY_KEY_VARIABLE = "PROMETHEUS_REWARD_POLICY_API_KEY"


@dataclass(frozen=True)
class Policy:
    source: Source
    sampling: Sampling
    chat: bool = True
    """Whether to send a plain prompt as a user's message, if the model has a chat template, or to continue it."""

    def __post_init__(self) -> None:
        sampling = self.sampling
        if sampling.n < 1 or sampling.max_tokens < 1 or sampling.temperature < 0 or not 0 < sampling.top_p <= 1:
            raise InputError(
                "Sampling needs n and max tokens of 1 or more, temperature 0 or more, and top-p in (0, 1]."
            )


@dataclass(frozen=True)
class Samples:
    prompt: PolicyPrompt
    """The prompt as the policy saw it. A plain prompt may have become a user's message."""
    completions: list[Completion]


class Sampler:
    def __init__(self, engine: Engine, scheduler: Scheduler, policy: Policy, date: datetime | None = None) -> None:
        self.engine = engine
        self.sampling = policy.sampling
        self._scheduler = scheduler
        self._date = date
        self._chat = policy.chat and bool(engine.tokenizer.pretrained.chat_template)
        self._reader = CompletionReader(engine.tokenizer.pretrained)

    @staticmethod
    async def open(policy: Policy, seed: int, job: Store | None) -> "Sampler":
        engine = await policy.source.connect()
        return await Sampler.on(engine, policy, seed, job)

    @staticmethod
    async def on(engine: Engine, policy: Policy, seed: int, job: Store | None) -> "Sampler":
        """Return a sampler on an engine that already runs the policy."""
        scheduler = Scheduler(engine, seed, await open_cache(engine, job, None))
        writes_date = TEMPLATE_CLOCK in str(engine.tokenizer.pretrained.chat_template)
        return Sampler(engine, scheduler, policy, _start_of(job) if writes_date else None)

    async def sample(self, rows: Sequence[Mapping[str, Any]], attempt: int = 0) -> list[Samples | Failure]:
        """Sample completions for each row's `prompt`, `tools` and `chat_template_kwargs`.

        Equal rows get equal completions, unless `attempt` differs.
        """
        return await loop.gather(self._sample_row(row, attempt) for row in rows)

    async def _sample_row(self, row: Mapping[str, Any], attempt: int) -> Samples | Failure:
        prompt = checked("prompt", self._prompt, row)
        if isinstance(prompt, Failure):
            return prompt
        request = checked("prompt", self._request, prompt)
        if isinstance(request, Failure):
            return request

        kept_controls = self._reader.kept_controls(prompt)
        settings = ["samples", self.sampling, attempt, *kept_controls]
        sampled_tokens = self.sampling.n * self.sampling.max_tokens
        compute = functools.partial(self._compute, kept_controls)
        [stored] = await self._scheduler.run([request], settings, sampled_tokens, compute, self._is_samples)
        if isinstance(stored, Failure):
            return stored
        read = functools.partial(self._reader.read, prompt, request.tokens.tolist())
        return Samples(prompt, list(map(read, stored["texts"], stored["finished"])))

    def _is_samples(self, stored: Any) -> bool:
        return fits(stored, {"texts": (str,) * self.sampling.n, "finished": (bool,) * self.sampling.n})

    def _prompt(self, row: Mapping[str, Any]) -> PolicyPrompt:
        prompt = PolicyPrompt.of_row(row)
        if not isinstance(prompt.prompt, str):
            return replace(prompt, date=self._date)
        if self._chat:
            return replace(prompt, prompt=[{"role": "user", "content": prompt.prompt}], date=self._date)
        if prompt.tools:
            raise InputError("it is plain text, so the policy wouldn't see its `tools`; make it a list of messages")
        return prompt

    def _request(self, prompt: PolicyPrompt) -> Request | Failure:
        tokenizer, context = self.engine.tokenizer, self.engine.context
        if len(read_prompt(prompt.prompt, prompt.tools).text) > MAX_CHARACTERS_PER_TOKEN * context:
            return Failure("prompt too long: it is far over the policy's context")
        if isinstance(prompt.prompt, str):
            tokens = tokenizer.encode_plain(prompt.prompt)
        else:
            try:
                tokens = tokenizer.encode_chat(prompt.prompt, prompt.clock, **prompt.template_arguments)
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                raise InputError(f"the policy's chat template refuses it: {error}") from error
        if len(tokens) + self.sampling.max_tokens > context:
            return Failure(f"prompt too long: with its completion it is over the policy's {context} tokens")
        return Request(tokens, group=short_digest(tokens.tobytes()))

    async def _compute(self, kept_controls: Sequence[int], requests: list[Request]) -> list[dict[str, Any] | Failure]:
        results: list[dict[str, Any] | Failure] = []
        for request, samples in zip(requests, await self.engine.sample(requests, self.sampling), strict=True):
            if isinstance(samples, Failure):
                results.append(samples)
            else:
                prompt_ids = request.tokens.tolist()
                texts = [self._reader.decode(prompt_ids, sample.tokens, kept_controls) for sample in samples]
                results.append({"texts": texts, "finished": [sample.finished for sample in samples]})
        return results


def _start_of(job: Store | None) -> datetime:
    """Return when the job first started. With today's date, prompts would change at midnight and be sampled again."""
    now = datetime.now().replace(microsecond=0)
    if job is None:
        return now
    key = key_of("start of the job")
    if stored := job.get([key], lambda value: fits(value, str)):
        return datetime.fromisoformat(stored[key])
    job.put({key: now.isoformat()})
    return now
