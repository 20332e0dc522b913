"""Identifying an engine's weights, so that cached results are reused only with the weights that produced them."""

import logging
import uuid
from typing import Any

import numpy as np

from prometheus_reward.engines.protocol import Engine, Request
from prometheus_reward.engines.tokenizer import Tokenizer
from prometheus_reward.errors import Failure, JudgeError
from prometheus_reward.runtime import Cache, Store, fits, key_of

logger = logging.getLogger(__name__)

_PROBE = "The quick brown fox, asked to grade 17 answers from 1 to 5, wrote"
_PROBE_TOLERANCE = 0.15  # In nats. This is above the noise of 16-bit weights.


class Probe:
    """Short prompts whose log-probabilities tell weights apart. Jobs store the results, so don't change the prompts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokens = tokenizer.encode(_PROBE)
        self.requests = [Request(tokens[:end]) for end in (4, 8, len(tokens))]
        self.labels: list[int] = tokens[:5].tolist()

    @staticmethod
    def agree(log_probs: Any, others: Any) -> bool:
        return np.allclose(log_probs, others, rtol=0, atol=_PROBE_TOLERANCE)


async def open_cache(engine: Engine, job: Store | None, shared: Store | None) -> Cache:
    """Return a cache on the given stores. The shared store is left out if the engine can't identify its weights."""
    if job is None and shared is None:
        return Cache()
    identity = engine.identity()
    if identity is not None:
        return Cache(identity, job=job, shared=shared)
    if job is None:
        return Cache()
    logger.info("The server doesn't identify the weights of %s, so nothing is shared with other jobs.", engine.model)
    return Cache(await _identity_by_probe(engine, job), job=job)


async def _identity_by_probe(engine: Engine, job: Store) -> str:
    """Return a name for unidentified weights, which the job reuses while they give the same results on a probe."""
    probe = Probe(engine.tokenizer)
    log_probs = await engine.read(probe.requests, probe.labels)
    if any(isinstance(each, Failure) for each in log_probs):
        raise JudgeError(f"The server fails on a short test prompt: {log_probs}. Check its log.")
    key = key_of(["weights seen", engine.model])
    results_shape = ((float,) * len(probe.labels),) * len(probe.requests)
    seen = job.get([key], lambda stored: fits(stored, [(str, results_shape)])).get(key, [])
    for identity, earlier in seen:
        if Probe.agree(log_probs, earlier):
            return identity
    if seen:
        logger.warning("The server's weights have changed since this job began, so its earlier work is not used.")
    identity = uuid.uuid4().hex
    job.put({key: [*seen, (identity, log_probs)]})
    return identity
