"""Which stored work belongs to an engine's weights."""

import logging
import uuid
from typing import Any

import numpy as np

from prometheus_reward.engines.interface import Engine, Request
from prometheus_reward.errors import Failure, JudgeError
from prometheus_reward.runtime import Cache, Store, key_of

logger = logging.getLogger(__name__)

_PROBE = "The quick brown fox, asked to grade 17 answers from 1 to 5, wrote"
_PROBE_TOLERANCE = 0.15  # Nats: above the noise of 16-bit weights.


async def open_cache(engine: Engine, job: Store | None, shared: Store | None) -> Cache:
    """A cache on those of the two stores that are safe to use with this engine's weights."""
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
    """A name for unidentified weights. The job uses it again for as long as they answer a probe the same way."""
    tokens = engine.tokenizer.encode(_PROBE)
    log_probs = await engine.read([Request(tokens[:end]) for end in (4, 8, len(tokens))], tokens[:5].tolist())
    if any(isinstance(each, Failure) for each in log_probs):
        raise JudgeError(f"The server fails on a short test prompt: {log_probs}. Check its log.")
    key = key_of(["weights seen", engine.model])
    seen: list[tuple[str, Any]] = job.get([key]).get(key, [])
    for identity, earlier in seen:
        if np.allclose(np.array(log_probs), earlier, rtol=0, atol=_PROBE_TOLERANCE):
            return identity
    if seen:
        logger.warning("The server's weights have changed since this job began, so its earlier work is not used.")
    identity = uuid.uuid4().hex
    job.put({key: [*seen, (identity, log_probs)]})
    return identity
