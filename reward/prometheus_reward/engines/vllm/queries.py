"""Requests to /v1/completions, and parsing their responses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from prometheus_reward.engines import Request, Sample, Sampling
from prometheus_reward.engines.vllm.server import BadResponse, Server
from prometheus_reward.runtime import in_batches

# Every field is given, since the model's generation_config.json would fill in those left out.
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0}
_READ_LABELS = {
    **_PLAIN_SAMPLING,
    "max_tokens": 1,
    "temperature": 0.0,
    "logprobs": 0,
    "return_tokens_as_token_ids": True,
}


@dataclass(frozen=True)
class Query[T]:
    """What to ask about each prompt of a request, and how to parse one choice of the response."""

    fields: dict[str, Any]
    parse: Callable[[dict[str, Any]], T]

    def with_fields(self, **fields: Any) -> "Query[T]":
        return replace(self, fields=self.fields | fields)

    async def post(
        self, server: Server, model: str, requests: Sequence[Request], rank: int | None = None
    ) -> list[list[T]]:
        """Send the prompts, and return each one's parsed choices."""
        prompts = [request.tokens for request in requests]
        response = await server.call("/v1/completions", {**self.fields, "model": model, "prompt": prompts}, rank)
        per_prompt = self.fields.get("n", 1)
        try:
            choices = sorted(response["choices"], key=lambda choice: choice["index"])
            if [choice["index"] for choice in choices] != list(range(len(prompts) * per_prompt)):
                raise ValueError("choices are missing or doubled")
            parsed = [self.parse(choice) for choice in choices]
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise BadResponse(f"{server.url} sent an unusable answer ({error!r})") from error
        return list(in_batches(parsed, per_prompt))


def read_query(labels: Sequence[int]) -> Query[list[float]]:
    keys = [f"token_id:{label}" for label in labels]

    def parse(choice: dict[str, Any]) -> list[float]:
        top = choice["logprobs"]["top_logprobs"][0]
        log_probs = [top[key] for key in keys]
        if any(log_prob is None or math.isnan(log_prob) for log_prob in log_probs):
            raise ValueError("a log-probability is NaN")
        if sum(map(math.exp, log_probs)) > 1.01:
            raise ValueError("these are not log-probabilities; is --logprobs-mode set?")
        return log_probs

    return Query({**_READ_LABELS, "logprob_token_ids": list(labels)}, parse)


def sample_query(sampling: Sampling) -> Query[Sample]:
    return Query({**_PLAIN_SAMPLING, **asdict(sampling), "return_token_ids": True}, _parse_sample)


def _parse_sample(choice: dict[str, Any]) -> Sample:
    finished = {"stop": True, "length": False}[choice["finish_reason"]]
    tokens = [int(token) for token in choice["token_ids"]]
    if finished:
        tokens = tokens[:-1]  # vLLM includes the stop token.
    return Sample(tokens, finished)
