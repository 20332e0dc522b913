"""The engine for a model served by vLLM: token ids in, exact label log-probabilities out."""

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from prometheus_reward.engines import Request, Sample, Sampling, Source
from prometheus_reward.engines.vllm.replicas import Replica, Replicas
from prometheus_reward.engines.vllm.server import Garbled, Rejected
from prometheus_reward.errors import Failure
from prometheus_reward.runtime import loop

T = TypeVar("T")
Parse = Callable[[dict[str, Any]], T]

# Every field is given, since the model's generation_config.json would fill in those left out.
_NEUTRAL = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0}
_READ = {**_NEUTRAL, "max_tokens": 1, "temperature": 0.0, "logprobs": 0, "return_tokens_as_token_ids": True}
_MAX_PROMPTS = 1024
# Garbled answers in a row, from a server that otherwise works, before a batch is halved or a lone row given up.
_STRIKES_FOR_BATCH, _STRIKES_FOR_ROW = 3, 10


class VLLMEngine:
    batch_tokens = 32768

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._salt: dict[str, str] = {}
        self.model, self.tokenizer, self.context = replicas.card.root, replicas.tokenizer, replicas.card.context
        self.concurrency = 12 * replicas.expected

    @staticmethod
    async def connect(source: Source) -> "VLLMEngine":
        replicas = Replicas(source)
        await replicas.connect()
        return VLLMEngine(replicas)

    def identity(self) -> str | None:
        return self._replicas.card.fingerprint

    def forget(self) -> None:
        self._salt = {"cache_salt": uuid.uuid4().hex}

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        body = {**_READ, **self._salt, "logprob_token_ids": list(labels)}
        parse = functools.partial(_label_log_probs, [f"token_id:{label}" for label in labels])
        parts = self._by_replica(requests)
        answers = await loop.gather(self._complete([requests[i] for i in part], body, parse) for part in parts)
        placed = dict(zip(itertools.chain(*parts), itertools.chain(*answers), strict=True))
        return [answer if isinstance(answer := placed[i], Failure) else answer[0] for i in range(len(requests))]

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        # A request has one seed, so each prompt goes alone. Its samples share the prefill through the prefix cache.
        body = {**_NEUTRAL, **self._salt, **vars(sampling), "return_token_ids": True}
        answers = await loop.gather(self._complete([r], {**body, "seed": r.seed}, _sample) for r in requests)
        return [answer for [answer] in answers]

    def _by_replica(self, requests: Sequence[Request]) -> list[list[int]]:
        """The requests' indexes, in parts that each go to one replica."""
        parts: dict[Replica | None, list[int]] = {}
        planned: list[tuple[Replica, int]] = []
        for group, members in itertools.groupby(enumerate(requests), lambda member: member[1].group):
            indexes = [index for index, _ in members]
            replica = self._replicas.home(group)
            parts.setdefault(replica, []).extend(indexes)
            if replica is not None:  # Count it as sent already, so that the next group goes elsewhere.
                tokens = sum(len(requests[index].tokens) for index in indexes)
                replica.load += tokens
                planned.append((replica, tokens))
        for replica, tokens in planned:
            replica.load -= tokens
        return [part[i : i + _MAX_PROMPTS] for part in parts.values() for i in range(0, len(part), _MAX_PROMPTS)]

    async def _complete(
        self, requests: list[Request], body: dict[str, Any], parse: Parse[T]
    ) -> list[list[T] | Failure]:
        """Each prompt's parsed choices. vLLM fails a whole request for one bad prompt, so halving finds it."""
        strikes = 0

        async def post(replica: Replica) -> list[list[T] | Failure]:
            nonlocal strikes
            try:
                return [*await _post(replica, requests, body, parse)]
            except Garbled as error:
                strikes += 1
                if strikes < (_STRIKES_FOR_ROW if len(requests) == 1 else _STRIKES_FOR_BATCH):
                    raise
                # If the server fails a tiny prompt too, this raises and the outage goes on to its deadline.
                await _post(replica, [Request(requests[0].tokens[:2])], {**body, "max_tokens": 1}, parse)
                raise Rejected(str(error)) from error

        tokens = sum(len(request.tokens) for request in requests)
        try:
            return await self._replicas.persist(functools.partial(self._replicas.send, requests[0].group, tokens, post))
        except Rejected as error:
            if len(requests) == 1:
                return [Failure(f"refused by the server: {error}")]
        middle = len(requests) // 2
        first, second = await loop.gather(
            self._complete(half, body, parse) for half in (requests[:middle], requests[middle:])
        )
        return first + second


async def _post(replica: Replica, requests: list[Request], body: dict[str, Any], parse: Parse[T]) -> list[list[T]]:
    prompts = [request.tokens for request in requests]
    answer = await replica.server.call(
        "/v1/completions", {**body, "model": replica.name, "prompt": prompts}, replica.rank
    )
    n = body.get("n", 1)
    try:
        choices = sorted(answer["choices"], key=lambda choice: choice["index"])
        if [choice["index"] for choice in choices] != list(range(len(prompts) * n)):
            raise ValueError("choices are missing or doubled")
        parsed = [parse(choice) for choice in choices]
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise Garbled(f"{replica.server.url} sent an unusable answer ({error!r})") from error
    return [parsed[start : start + n] for start in range(0, len(parsed), n)]


def _label_log_probs(labels: list[str], choice: dict[str, Any]) -> list[float]:
    top = choice["logprobs"]["top_logprobs"][0]
    log_probs = [top[label] for label in labels]
    if not sum(map(math.exp, log_probs)) <= 1.01:
        raise ValueError("these are not log-probabilities; is --logprobs-mode set?")
    return log_probs


def _sample(choice: dict[str, Any]) -> Sample:
    finished = {"stop": True, "length": False}[choice["finish_reason"]]
    tokens = [int(token) for token in choice["token_ids"]]
    return Sample(tokens[:-1] if finished else tokens, finished)
