"""Spreading requests over a model's replicas, surviving their failures, and checking that their weights agree."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from prometheus_reward.engines import Probe, Source, Tokenizer
from prometheus_reward.engines.vllm.queries import read_query
from prometheus_reward.engines.vllm.retries import retry_until_deadline
from prometheus_reward.engines.vllm.server import (
    BadResponse,
    ModelUnknown,
    PromptsFailed,
    Refused,
    ServedModel,
    Server,
    ServerBusy,
    ServerDown,
    TransientError,
)
from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.runtime import short_digest

logger = logging.getLogger(__name__)

_TOKENIZER_PROBE = "###Feedback: Ünïcode, 数字 1234 and\n\n\tcode(x) {y} don't all split alike. [RESULT] 4 [RESULT] A"
_REMEMBERED_GROUPS = 16384
_RECHECK_SECONDS = 1.0
_REQUESTS_PER_RANK = 96
# Loads within this many tokens count as equal. The group's hash then decides, so that all processes choose alike.
_LOAD_STEP = 2048
# A run sends many thousands of probes, so one stray result, or one failure, must decide nothing.
_TRIES = 5


@dataclass(eq=False)
class Replica:
    """A server, or one of its data-parallel ranks."""

    server: Server
    rank: int | None
    name: str
    """The model's name on that server."""
    load: int = 0
    """How many tokens its unanswered requests have."""
    avoid_until: float = 0
    """After a busy or bad response, other replicas are preferred until this time."""
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_REQUESTS_PER_RANK))


class Replicas:
    model: ServedModel
    tokenizer: Tokenizer
    weighs_load = True
    """Whether to prefer idle replicas. Each process sees only its own load, so without this they all choose alike."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._servers = [Server(url, source) for url in source.urls]
        self._up: dict[Server, list[Replica]] = {}
        self._checks: dict[Server, asyncio.Task[None]] = {}
        self._assignments: OrderedDict[int, Replica] = OrderedDict()
        self._fatal_error: Exception | None = None
        self._last_error: Exception | None = None
        self._last_use = time.monotonic()

    async def connect(self) -> None:
        """Wait for one server, and check all that answer. The others join when they come up."""
        self.model = await self.retry(self._describe_first_to_answer)
        source = self._source.tokenizer or self.model.root
        try:
            self.tokenizer = await asyncio.to_thread(Tokenizer, source, self._source.chat_template)
        except InputError as error:
            raise InputError(f"{error} The client needs the served model's tokenizer: pass `tokenizer`.") from error
        self._weights = _WeightsCheck(self.tokenizer)
        self._checks = {server: asyncio.create_task(self._admit_when_ready(server)) for server in self._servers}
        await asyncio.wait(self._checks.values(), timeout=3)
        await self.retry(self._require_a_server)

    @property
    def expected_count(self) -> int:
        """The number of replicas when all servers are up."""
        return len(self._servers) * self.model.ranks

    def assign_all(self, groups: Sequence[tuple[int, int]]) -> list[Replica | None]:
        """Choose a replica for each of several `(group, tokens)` that are about to be sent together."""
        replicas = []
        for group, tokens in groups:
            replica = self._assign(group)
            replicas.append(replica)
            if replica is not None:
                replica.load += tokens  # This is temporary, so that the next group goes elsewhere.
        # `send` counts the tokens when they really go out.
        for replica, (_, tokens) in zip(replicas, groups, strict=True):
            if replica is not None:
                replica.load -= tokens
        return replicas

    async def send[T](self, group: int, tokens: int, request: Callable[[Replica], Awaitable[T]]) -> T:
        """Try `request` once, on the group's replica."""
        replica = self._assign(group)
        await self._require_a_server()
        assert replica is not None
        replica.load += tokens
        try:
            async with replica.slots:
                if not self._is_up(replica):  # It failed while this request waited its turn.
                    raise self._outage()
                answer = await request(replica)
            await self._confirm_weights(replica.server, replica.name)
            return answer
        except _WeightsChanged:
            self._up.pop(replica.server, None)
            raise
        except ServerDown as error:
            self._last_error = error
            if self._is_up(replica):
                del self._up[replica.server]
                logger.warning("%s. %s", error, "The others take its work." if self._up else self._retry_notice)
            raise
        except (ServerBusy, BadResponse, PromptsFailed) as error:
            replica.avoid_until = time.monotonic() + _RECHECK_SECONDS
            if isinstance(error, ModelUnknown):
                await self._verify(replica.server, await replica.server.describe(self._source.model))
            raise
        finally:
            replica.load -= tokens

    async def retry[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        return await retry_until_deadline(attempt, self._source.deadline)

    def _assign(self, group: int) -> Replica | None:
        """Return the replica that has the group's prefix cached, or else the least loaded, or None if all are down."""
        self._last_use = now = time.monotonic()
        self._recheck_down_servers()
        replica = self._assignments.pop(group, None)
        if replica is None or not self._is_up(replica) or replica.avoid_until > now:
            replica = self._least_loaded(group, now)
        if replica is None:
            return None
        self._assignments[group] = replica
        if len(self._assignments) > _REMEMBERED_GROUPS:
            self._assignments.popitem(last=False)
        return replica

    def _least_loaded(self, group: int, now: float) -> Replica | None:
        def cost(replica: Replica) -> tuple[bool, int, int]:
            is_avoided = replica.avoid_until > now
            load = replica.load // _LOAD_STEP if self.weighs_load else 0
            rendezvous_hash = short_digest(f"{replica.server.url} {replica.rank}".encode(), seed=group)
            return is_avoided, load, rendezvous_hash

        return min(itertools.chain(*self._up.values()), key=cost, default=None)

    def _recheck_down_servers(self) -> None:
        for server in self._servers:
            if server not in self._up and self._checks[server].done():
                self._checks[server] = asyncio.create_task(self._admit_when_ready(server))

    async def _describe_first_to_answer(self) -> ServedModel:
        tasks = [asyncio.create_task(server.describe(self._source.model)) for server in self._servers]
        try:
            for description in asyncio.as_completed(tasks):
                try:
                    return await description
                except TransientError as error:
                    last_error = error
            level = logging.DEBUG if self._last_error else logging.WARNING  # Warn only once.
            logger.log(level, "%s. %s", last_error, self._retry_notice)
            self._last_error = last_error
            raise last_error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def _retry_notice(self) -> str:
        return f"Trying again for up to {self._source.deadline:g} s."

    def _is_up(self, replica: Replica) -> bool:
        return replica in self._up.get(replica.server, ())

    async def _require_a_server(self) -> None:
        """Raise a fatal error that a background check found (only once), or the latest error if no server is up."""
        if self._fatal_error is not None:
            fatal, self._fatal_error = self._fatal_error, None
            raise fatal
        if not self._up:
            raise self._outage()

    def _outage(self) -> TransientError:
        """Return the error for a request whose server is out of use."""
        error_type = Refused if isinstance(self._last_error, Refused) else ServerDown
        return error_type(str(self._last_error or "no server is ready"))

    async def _admit_when_ready(self, server: Server) -> None:
        """Poll until the server answers with this job's model, or until no request has come for a whole deadline."""
        while True:
            try:
                model = await server.describe(self._source.model)
                await self._verify(server, model)
            except TransientError as error:
                self._last_error = error
                if time.monotonic() - self._last_use > self._source.deadline:
                    return
                await asyncio.sleep(_RECHECK_SECONDS if isinstance(error, ServerDown) else 0.1)
            except (InputError, JudgeError) as error:
                self._fatal_error = error
                return
            else:
                self._up[server] = _replicas_of(server, model)
                return

    async def _verify(self, server: Server, model: ServedModel) -> None:
        ours = self.model.fingerprint or self.model.root
        theirs = model.fingerprint or model.root
        if ours != theirs:
            raise JudgeError(
                f"{server.url} serves {theirs}, but this job uses {ours}. Serve one model on all replicas."
            )
        if model.context != self.model.context:
            raise JudgeError(
                f"{server.url} has another context length than this job began with. Start all replicas alike."
            )
        body = {"model": model.names[0], "prompt": _TOKENIZER_PROBE, "add_special_tokens": False}
        try:
            tokens = (await server.ask("/tokenize", body))["tokens"]
        except (Refused, LookupError) as error:
            raise JudgeError(f"Can't check the tokenizer of {server.url}: {error}. Leave /tokenize open.") from error
        if tokens != self.tokenizer.encode(_TOKENIZER_PROBE).tolist():
            raise InputError(
                f"The tokenizer of {self.tokenizer.source} disagrees with that of {server.url}, so its grades would be "
                "wrong. Pass the served model's as `tokenizer`."
            )
        await self._confirm_weights(server, model.names[0])

    async def _confirm_weights(self, server: Server, name: str) -> None:
        if self.model.fingerprint is None:  # With a fingerprint, every request names the weights.
            await self._weights.confirm(server, name)


class _WeightsChanged(JudgeError):
    """A server gives other results on the probe than the first one did."""


class _WeightsCheck:
    """Probes a server after each response, since vLLM doesn't name its weights and may restart between requests."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._probe = Probe(tokenizer)
        self._query = read_query(self._probe.labels)
        self._expected: list[list[float]] | None = None
        self._one_at_a_time: dict[Server, asyncio.Lock] = {}
        self._next_check: dict[Server, asyncio.Task[None]] = {}

    async def confirm(self, server: Server, model: str) -> None:
        """Wait for a probe that is sent after this call began. Calls that wait at the same time share one probe."""
        if server not in self._next_check:
            check = self._next_check[server] = asyncio.create_task(self._check_in_turn(server, model))
            check.add_done_callback(asyncio.Task.exception)  # All its callers may have been cancelled.
        await asyncio.shield(self._next_check[server])

    async def _check_in_turn(self, server: Server, model: str) -> None:
        async with self._one_at_a_time.setdefault(server, asyncio.Lock()):
            del self._next_check[server]
            for _ in range(_TRIES):
                log_probs = await self._ask(server, model)
                self._expected = self._expected or log_probs
                if Probe.agree(log_probs, self._expected):
                    return
        raise _WeightsChanged(
            f"{server.url} serves other weights under the name {model} than this job began with: it gives other "
            "probabilities on a test prompt. Serve one model on all replicas, and keep it until the job ends."
        )

    async def _ask(self, server: Server, model: str) -> list[list[float]]:
        for _ in range(_TRIES):
            try:
                return [choices[0] for choices in await self._query.post(server, model, self._probe.requests)]
            except ServerDown:
                raise
            except TransientError as error:
                last_error = error
        raise last_error


def _replicas_of(server: Server, model: ServedModel) -> list[Replica]:
    # Asking for the model by its fingerprint makes a server that restarts with other weights refuse us.
    name = model.fingerprint or model.names[0]
    if model.ranks == 1:
        return [Replica(server, None, name)]
    return [Replica(server, rank, name) for rank in range(model.ranks)]
