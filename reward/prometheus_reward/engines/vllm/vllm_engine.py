"""The engine for a model served by vLLM: token ids in, exact label log-probabilities out."""

import functools
import itertools
import uuid
from collections.abc import Iterable, Sequence

from prometheus_reward.engines import Request, Sample, Sampling, Source
from prometheus_reward.engines.vllm.queries import Query, read_query, sample_query
from prometheus_reward.engines.vllm.replicas import Replica, Replicas
from prometheus_reward.engines.vllm.retries import retry_times
from prometheus_reward.engines.vllm.server import BadResponse, PromptsFailed
from prometheus_reward.errors import Failure
from prometheus_reward.runtime import in_batches, loop

_MAX_PROMPTS = 1024
# How often a request is tried on a server that otherwise works, before a batch is halved or a lone prompt is given up.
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

    def room_for(self, sampling: Sampling) -> int:
        return sampling.n * sampling.max_tokens

    def identity(self) -> str | None:
        return self._replicas.model.fingerprint

    def forget(self) -> None:
        # With a new salt, vLLM finds none of the earlier prompts in its prefix cache.
        self._salt = {"cache_salt": uuid.uuid4().hex}

    def share_with_other_clients(self) -> None:
        self._replicas.weighs_load = False

    async def read(self, requests: Sequence[Request], labels: Sequence[int]) -> list[list[float] | Failure]:
        query = read_query(labels).with_fields(**self._salt)
        batches = self._batches_by_replica(requests)
        outcomes = await loop.gather(self._complete([requests[i] for i in batch], query) for batch in batches)
        log_probs: dict[int, list[float] | Failure] = {}
        for index, choices in zip(itertools.chain(*batches), itertools.chain(*outcomes), strict=True):
            log_probs[index] = choices if isinstance(choices, Failure) else choices[0]
        return [log_probs[index] for index in range(len(requests))]

    async def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample] | Failure]:
        # A request has one seed, so each prompt goes alone. Its samples share the prefill through the prefix cache.
        query = sample_query(sampling).with_fields(**self._salt)
        outcomes = await loop.gather(
            self._complete([request], query.with_fields(seed=request.seed)) for request in requests
        )
        return list(itertools.chain(*outcomes))

    def _batches_by_replica(self, requests: Sequence[Request]) -> list[list[int]]:
        """Return the requests' indices, in batches that each go to one replica. A group stays together."""
        runs = [list(run) for _, run in itertools.groupby(range(len(requests)), lambda index: requests[index].group)]
        groups = [(requests[run[0]].group, _count_tokens(requests[index] for index in run)) for run in runs]
        by_replica: dict[Replica | None, list[int]] = {}
        for replica, run in zip(self._replicas.assign_all(groups), runs, strict=True):
            by_replica.setdefault(replica, []).extend(run)
        return [batch for indices in by_replica.values() for batch in in_batches(indices, _MAX_PROMPTS)]

    async def _complete[T](self, requests: list[Request], query: Query[T]) -> list[list[T] | Failure]:
        """Return each prompt's parsed choices. vLLM fails a whole request for one bad prompt, so halving finds it."""
        post = functools.partial(_post, requests, query)
        send = functools.partial(self._replicas.send, requests[0].group, _count_tokens(requests), post)
        tries = _TRIES_FOR_PROMPT if len(requests) == 1 else _TRIES_FOR_BATCH
        try:
            return list(await retry_times(functools.partial(self._replicas.retry, send), PromptsFailed, tries))
        except PromptsFailed as error:
            if len(requests) == 1:
                return [Failure(f"refused by the server: {error}", blame="judge")]
        middle = len(requests) // 2
        halves = (requests[:middle], requests[middle:])
        first, second = await loop.gather(self._complete(half, query) for half in halves)
        return first + second


def _count_tokens(requests: Iterable[Request]) -> int:
    return sum(len(request.tokens) for request in requests)


async def _post[T](requests: list[Request], query: Query[T], replica: Replica) -> list[list[T]]:
    try:
        return await query.post(replica.server, replica.name, requests, replica.rank)
    except BadResponse as error:
        # Suspect the prompts only if the server can do a trivial one. If it can't, this raises the server's error.
        trivial = Request(requests[0].tokens[:2])
        await query.with_fields(max_tokens=1).post(replica.server, replica.name, [trivial], replica.rank)
        raise PromptsFailed(str(error)) from error
