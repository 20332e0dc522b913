"""The engine for a model served by vLLM: token ids in, exact label log-probabilities out."""

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from prometheus_reward.engines import Request, Sample, Sampling, Source
from prometheus_reward.engines.vllm.replicas import Replica, Replicas
from prometheus_reward.engines.vllm.server import BadResponse, RequestRejected
from prometheus_reward.errors import Failure
from prometheus_reward.runtime import loop

T = TypeVar("T")
Parse = Callable[[dict[str, Any]], T]

# Every field is given, since the model's generation_config.json would fill in those left out.
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0}
_READ_LABELS = {
    **_PLAIN_SAMPLING,
    "max_tokens": 1,
    "temperature": 0.0,
    "logprobs": 0,
    "return_tokens_as_token_ids": True,
}
_MAX_PROMPTS = 1024
# Bad responses to one request, from a server that otherwise works, before a batch is halved or a lone prompt given up.
_TRIES_FOR_BATCH = 3
_TRIES_FOR_PROMPT = 10


class VLLMEngine:
    batch_tokens = 32768

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._salt: dict[str, str] = {}
        self.model = replicas.model.root
        self.tokenizer = replicas.tokenizer
        self.context = replicas.model.context
        self.concurrency = 12 * replicas.expected_count

    @staticmethod
    async def connect(source: Source) -> "VLLMEngine":
        replicas = Replicas(source)
        await replicas.connect()
        return VLLMEngine(replicas)

    def identity(self) -> str | None:
        return self._replicas.model.fingerprint

    def forget(self) -> None:
        # With a new salt, vLLM finds none of the earlier prompts in its prefix cache.
        self._salt = {"cache_salt": uuid.uuid4().hex}

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        body = {**_READ_LABELS, **self._salt, "logprob_token_ids": list(labels)}
        parse = functools.partial(_parse_log_probs, [f"token_id:{label}" for label in labels])
        batches = self._batches_by_replica(requests)
        outcomes = await loop.gather(self._complete([requests[i] for i in batch], body, parse) for batch in batches)
        log_probs: dict[int, list[float] | Failure] = {}
        for index, choices in zip(itertools.chain(*batches), itertools.chain(*outcomes), strict=True):
            log_probs[index] = choices if isinstance(choices, Failure) else choices[0]
        return [log_probs[index] for index in range(len(requests))]

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        # A request has one seed, so each prompt goes alone. Its samples share the prefill through the prefix cache.
        body = {**_PLAIN_SAMPLING, **self._salt, **vars(sampling), "return_token_ids": True}
        outcomes = await loop.gather(
            self._complete([request], {**body, "seed": request.seed}, _parse_sample) for request in requests
        )
        return list(itertools.chain(*outcomes))

    def _batches_by_replica(self, requests: Sequence[Request]) -> list[list[int]]:
        """The requests' indexes, in batches that each go to one replica. A group stays together."""
        runs = [list(run) for _, run in itertools.groupby(range(len(requests)), lambda index: requests[index].group)]
        groups = [(requests[run[0]].group, _count_tokens(requests[index] for index in run)) for run in runs]
        by_replica: dict[Replica | None, list[int]] = {}
        for replica, run in zip(self._replicas.assign_all(groups), runs, strict=True):
            by_replica.setdefault(replica, []).extend(run)
        return [
            indexes[start : start + _MAX_PROMPTS]
            for indexes in by_replica.values()
            for start in range(0, len(indexes), _MAX_PROMPTS)
        ]

    async def _complete(
        self, requests: list[Request], body: dict[str, Any], parse: Parse[T]
    ) -> list[list[T] | Failure]:
        """Each prompt's parsed choices. vLLM fails a whole request for one bad prompt, so halving finds it."""
        try:
            return list(await self._post_with_retries(requests, body, parse))
        except RequestRejected as error:
            if len(requests) == 1:
                return [Failure(f"refused by the server: {error}")]
        middle = len(requests) // 2
        halves = (requests[:middle], requests[middle:])
        first, second = await loop.gather(self._complete(half, body, parse) for half in halves)
        return first + second

    async def _post_with_retries(self, requests: list[Request], body: dict[str, Any], parse: Parse[T]) -> list[list[T]]:
        """Raises `RequestRejected` if a prompt is at fault, and `JudgeUnavailable` if the server is."""
        tries_left = _TRIES_FOR_PROMPT if len(requests) == 1 else _TRIES_FOR_BATCH

        async def post(replica: Replica) -> list[list[T]]:
            nonlocal tries_left
            try:
                return await _post(replica, requests, body, parse)
            except BadResponse as error:
                tries_left -= 1
                if tries_left > 0:
                    raise
                # Blame the prompts only if the server can do a trivial one. If not, this raises and retries go on.
                trivial = Request(requests[0].tokens[:2])
                await _post(replica, [trivial], {**body, "max_tokens": 1}, parse)
                raise RequestRejected(str(error)) from error

        attempt = functools.partial(self._replicas.send, requests[0].group, _count_tokens(requests), post)
        return await self._replicas.retry(attempt)


def _count_tokens(requests: Iterable[Request]) -> int:
    return sum(len(request.tokens) for request in requests)


async def _post(replica: Replica, requests: list[Request], body: dict[str, Any], parse: Parse[T]) -> list[list[T]]:
    prompts = [request.tokens for request in requests]
    response = await replica.server.call(
        "/v1/completions", {**body, "model": replica.name, "prompt": prompts}, replica.rank
    )
    per_prompt = body.get("n", 1)
    try:
        choices = sorted(response["choices"], key=lambda choice: choice["index"])
        if [choice["index"] for choice in choices] != list(range(len(prompts) * per_prompt)):
            raise ValueError("choices are missing or doubled")
        parsed = [parse(choice) for choice in choices]
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise BadResponse(f"{replica.server.url} sent an unusable answer ({error!r})") from error
    return [parsed[start : start + per_prompt] for start in range(0, len(parsed), per_prompt)]


def _parse_log_probs(labels: list[str], choice: dict[str, Any]) -> list[float]:
    top = choice["logprobs"]["top_logprobs"][0]
    log_probs = [top[label] for label in labels]
    total = sum(map(math.exp, log_probs))
    if math.isnan(total) or total > 1.01:
        raise ValueError("these are not log-probabilities; is --logprobs-mode set?")
    return log_probs


def _parse_sample(choice: dict[str, Any]) -> Sample:
    finished = {"stop": True, "length": False}[choice["finish_reason"]]
    tokens = [int(token) for token in choice["token_ids"]]
    if finished:
        tokens = tokens[:-1]  # vLLM includes the stop token.
    return Sample(tokens, finished)
