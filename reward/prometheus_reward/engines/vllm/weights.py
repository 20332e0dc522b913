"""Making sure that servers without a fingerprint all have the same weights, and keep them."""

import asyncio

from prometheus_reward.engines import Probe, Tokenizer
from prometheus_reward.engines.vllm.queries import read_query
from prometheus_reward.engines.vllm.server import Server, ServerDown, TransientError
from prometheus_reward.errors import JudgeError

# A run sends many thousands of probes, so one stray result, or one failure, must decide nothing.
_TRIES = 5


class OtherWeights(JudgeError):
    """A server answers the probe differently than the first one did."""


class WeightsWatch:
    """vLLM names no weights, and a restart may pass between two requests. So a probe follows the answers."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._probe = Probe(tokenizer)
        self._query = read_query(self._probe.labels)
        self._expected: list[list[float]] | None = None
        self._one_at_a_time: dict[Server, asyncio.Lock] = {}
        self._next_check: dict[Server, asyncio.Task[None]] = {}

    async def confirm(self, server: Server, model: str) -> None:
        """Wait for a probe that is sent after this call began. All who wait meanwhile share that one probe."""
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
        raise OtherWeights(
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
