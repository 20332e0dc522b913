"""Spreading requests over the replicas of one model, and outliving their failures."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import tenacity
import xxhash

from prometheus_reward.engines import Source, Tokenizer
from prometheus_reward.engines.vllm.server import (
    REQUESTS_PER_RANK,
    Busy,
    Card,
    Down,
    Garbled,
    Rejected,
    Server,
    Transient,
)
from prometheus_reward.errors import InputError, JudgeError, JudgeUnavailable

logger = logging.getLogger(__name__)
T = TypeVar("T")

_TOKENIZER_PROBE = "###Feedback: Ünïcode, 数字 1234 and\n\n\tcode(x) {y} don't all split alike. [RESULT] 4 [RESULT] A"
_REMEMBERED_GROUPS = 16384
_RECHECK_SECONDS = 1.0
_LOAD_STEP = 2048  # Tokens. Loads this close count as equal, and the group's hash decides, alike in every process.
_jitter = tenacity.wait_random_exponential(multiplier=0.05, max=5)


@dataclass(eq=False)
class Replica:
    """A server, or one of its data-parallel ranks."""

    server: Server
    rank: int | None
    name: str
    """The model's name there."""
    load: int = 0
    """The tokens given to it and not yet answered."""
    rest_until: float = 0
    slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(REQUESTS_PER_RANK))


class Replicas:
    card: Card
    tokenizer: Tokenizer

    def __init__(self, source: Source) -> None:
        self._source = source
        self._servers = [Server(url, source) for url in source.urls]
        self._up: dict[Server, list[Replica]] = {}
        self._checks: dict[Server, asyncio.Task[None]] = {}
        self._homes: OrderedDict[int, Replica] = OrderedDict()
        self._fatal: Exception | None = None
        self._last_trouble: Exception | None = None
        self._last_use = time.monotonic()

    async def connect(self) -> None:
        """Wait for one server, and check all that answer. The others join when they come up."""

        async def first_card() -> Card:
            asked = [asyncio.create_task(server.describe(self._source.model)) for server in self._servers]
            try:
                for answer in asyncio.as_completed(asked):
                    try:
                        return await answer
                    except Transient as error:
                        trouble = error
                logger.log(logging.DEBUG if self._last_trouble else logging.WARNING, "%s. %s", trouble, self._patience)
                self._last_trouble = trouble
                raise trouble
            finally:
                for task in asked:
                    task.cancel()
                await asyncio.gather(*asked, return_exceptions=True)

        self.card = await self.persist(first_card)
        source = self._source.tokenizer or self.card.root
        try:
            self.tokenizer = await asyncio.to_thread(Tokenizer, source, self._source.chat_template)
        except InputError as error:
            raise InputError(f"{error} The client needs the served model's tokenizer: pass `tokenizer`.") from error
        self._checks = {server: asyncio.create_task(self._bring_up(server)) for server in self._servers}
        await asyncio.wait(self._checks.values(), timeout=3)
        await self.persist(self._any_up)

    @property
    def expected(self) -> int:
        return len(self._servers) * self.card.ranks

    def home(self, group: int) -> Replica | None:
        """The replica for a group: the one that has its prefix, else the least loaded. None if all are down."""
        self._last_use = now = time.monotonic()
        for server in self._servers:
            if server not in self._up and self._checks[server].done():
                self._checks[server] = asyncio.create_task(self._bring_up(server))
        replica = self._homes.pop(group, None)
        if replica is None or not self._is_up(replica) or replica.rest_until > now:
            ready = [replica for replicas in self._up.values() for replica in replicas]
            if not ready:
                return None
            replica = min(ready, key=lambda r: (r.rest_until > now, r.load // _LOAD_STEP, _affinity(group, r)))
        self._homes[group] = replica
        if len(self._homes) > _REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        return replica

    async def send(self, group: int, tokens: int, request: Callable[[Replica], Awaitable[T]]) -> T:
        """One try at `request`, on the group's replica."""
        replica = self.home(group)
        await self._any_up()
        assert replica is not None
        replica.load += tokens
        try:
            async with replica.slots:
                if not self._is_up(replica):  # It failed while this request waited its turn.
                    raise Down(str(self._last_trouble))
                return await request(replica)
        except Down as error:
            self._last_trouble = error
            if self._is_up(replica):
                del self._up[replica.server]
                logger.warning("%s. %s", error, "The others take its work." if self._up else self._patience)
            raise
        except (Busy, Garbled):
            replica.rest_until = time.monotonic() + _RECHECK_SECONDS
            raise
        finally:
            replica.load -= tokens

    async def persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again, backing off, until the deadline has passed since the first failure."""
        first_failure: list[float] = []

        def overdue(state: tenacity.RetryCallState) -> bool:
            first_failure[:] = first_failure or [time.monotonic()]
            return time.monotonic() - first_failure[0] >= self._source.deadline

        def pause(state: tenacity.RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            return min(max(_jitter(state), error.retry_after if isinstance(error, Busy) else 0), self._source.deadline)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(Transient), wait=pause, stop=overdue, reraise=True
        )
        try:
            return await retrying(attempt)
        except Transient as error:
            raise JudgeUnavailable(
                f"No usable answer for {self._source.deadline:g} s: {error}. Check the server and its address, or "
                "raise `deadline`."
            ) from error

    @property
    def _patience(self) -> str:
        return f"Trying again for up to {self._source.deadline:g} s."

    def _is_up(self, replica: Replica) -> bool:
        return replica in self._up.get(replica.server, ())

    async def _any_up(self) -> None:
        if self._fatal is not None:
            fatal, self._fatal = self._fatal, None
            raise fatal
        if not self._up:
            raise Down(str(self._last_trouble or "no server is ready"))

    async def _bring_up(self, server: Server) -> None:
        """Take the server in once it answers and proves to serve the same model. Gives up when nobody is waiting."""
        while True:
            try:
                card = await server.describe(self._source.model)
                await self._verify(server, card)
            except Transient as error:
                self._last_trouble = error
                if time.monotonic() - self._last_use > self._source.deadline:
                    return
                await asyncio.sleep(_RECHECK_SECONDS if isinstance(error, Down) else 0.1)
            except (InputError, JudgeError) as error:
                self._fatal = error
                return
            else:
                # Asking for the fingerprint by name makes a server that restarts with other weights refuse us.
                ranks = range(card.ranks) if card.ranks > 1 else [None]
                self._up[server] = [Replica(server, rank, card.fingerprint or card.names[0]) for rank in ranks]
                return

    async def _verify(self, server: Server, card: Card) -> None:
        ours, theirs = (f"{each.fingerprint or each.root}" for each in (self.card, card))
        if ours != theirs:
            raise JudgeError(
                f"{server.url} serves {theirs}, but this job uses {ours}. Serve one model on all replicas."
            )
        if card.context != self.card.context:
            raise JudgeError(
                f"{server.url} has another context length than this job began with. Start all replicas alike."
            )
        body = {"model": card.names[0], "prompt": _TOKENIZER_PROBE, "add_special_tokens": False}
        try:
            tokens = (await server.call("/tokenize", body))["tokens"]
        except (Rejected, LookupError) as error:
            raise JudgeError(f"Can't check the tokenizer of {server.url}: {error}. Leave /tokenize open.") from error
        if tokens != self.tokenizer.encode(_TOKENIZER_PROBE).tolist():
            raise InputError(
                f"The tokenizer of {self.tokenizer.source} disagrees with that of {server.url}, so its grades would be "
                "wrong. Pass the served model's as `tokenizer`."
            )


def _affinity(group: int, replica: Replica) -> int:
    return xxhash.xxh3_64_intdigest(f"{replica.server.url} {replica.rank}".encode(), seed=group)
