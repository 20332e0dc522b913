"""Sampling completions from a policy, on the engines that the judge uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from prometheus_reward.engines.identity import open_cache
from prometheus_reward.engines.interface import Engine, Request, Sampling
from prometheus_reward.engines.scheduler import Scheduler
from prometheus_reward.engines.source import Source
from prometheus_reward.engines.tokenizer import as_tokens
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.rows import Text, prompt_text
from prometheus_reward.runtime import Store, short_digest

POLICY_KEY_VARIABLE = "PROMETHEUS_REWARD_POLICY_API_KEY"


@dataclass(frozen=True)
class Policy:
    source: Source
    sampling: Sampling
    chat: bool = True
    """Whether a plain prompt is a user's message, for a model with a chat template. Otherwise it is continued."""

    def __post_init__(self) -> None:
        sampling = self.sampling
        if sampling.n < 1 or sampling.max_tokens < 1 or sampling.temperature < 0 or not 0 < sampling.top_p <= 1:
            raise InputError(
                "Sampling needs n and max tokens of 1 or more, temperature 0 or more, and top-p in (0, 1]."
            )


@dataclass(frozen=True)
class Completions:
    texts: list[Text]
    """Messages where the prompt was messages, as TRL expects."""
    finished: list[bool]
    """False where the token limit cut one off."""


class Sampler:
    def __init__(self, engine: Engine, scheduler: Scheduler, policy: Policy) -> None:
        self.engine, self.scheduler, self.sampling = engine, scheduler, policy.sampling
        self._chat = policy.chat and bool(engine.tokenizer.pretrained.chat_template)

    @staticmethod
    async def open(policy: Policy, seed: int, job: Store | None) -> "Sampler":
        engine = await policy.source.connect()
        return Sampler(engine, Scheduler(engine, seed, await open_cache(engine, job, None)), policy)

    async def sample(self, prompts: Sequence[Text], attempt: int = 0) -> list[Completions | Failure]:
        """Equal prompts get equal completions, unless `attempt` differs."""
        requests = [self._request(prompt) for prompt in prompts]
        sampled_tokens = self.sampling.n * self.sampling.max_tokens
        valid = [request for request in requests if isinstance(request, Request)]
        stored = iter(
            await self.scheduler.run(valid, ["samples", self.sampling, attempt], sampled_tokens, self._compute)
        )
        results = [next(stored) if isinstance(request, Request) else request for request in requests]
        return [
            result if isinstance(result, Failure) else _completions(prompt, Completions(**result))
            for prompt, result in zip(prompts, results, strict=True)
        ]

    def _request(self, prompt: Text) -> Request | Failure:
        tokenizer = self.engine.tokenizer
        try:
            if len(prompt_text(prompt)) > 32 * self.engine.context:
                return Failure("prompt too long: it is far over the policy's context")
            if isinstance(prompt, str) and not self._chat:
                tokens = as_tokens(tokenizer.pretrained(prompt, split_special_tokens=True)["input_ids"])
            else:
                tokens = tokenizer.encode_chat(
                    [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                )
        except (InputError, jinja2.TemplateError, TypeError) as error:
            return Failure(f"bad prompt: {error}")
        if len(tokens) + self.sampling.max_tokens > self.engine.context:
            return Failure(f"prompt too long: with its completion it is over the policy's {self.engine.context} tokens")
        return Request(tokens, short_digest(tokens.tobytes()))

    async def _compute(self, requests: list[Request]) -> list[dict[str, Any] | Failure]:
        results: list[dict[str, Any] | Failure] = []
        for request, samples in zip(requests, await self.engine.sample(requests, self.sampling), strict=True):
            if isinstance(samples, Failure):
                results.append(samples)
            else:
                texts = [self.engine.tokenizer.decode_after(request.tokens, sample.tokens) for sample in samples]
                results.append({"texts": texts, "finished": [sample.finished for sample in samples]})
        return results


def _completions(prompt: Text, plain: Completions) -> Completions:
    if isinstance(prompt, str):
        return plain
    return replace(plain, texts=[[{"role": "assistant", "content": str(text).lstrip(" ")}] for text in plain.texts])
