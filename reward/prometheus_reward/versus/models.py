"""Makes matchups by sampling from two models, one after the other, on the same prompts."""

import gc
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from prometheus_reward.engines import Policy, Sampler, Samples, hub
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs import work_through
from prometheus_reward.rows import AnyRubric, task_of_row
from prometheus_reward.runtime import Store, key_of, loop
from prometheus_reward.tables import Row
from prometheus_reward.versus.matchups import Matchup
from prometheus_reward.versus.sides import category_of

logger = logging.getLogger(__name__)
MaybeSamples = Samples | Failure

_NOT_SAMPLED = Failure("not sampled")


def is_model_folder(name: str) -> bool:
    return any(Path(name, file).expanduser().is_file() for file in ("config.json", "adapter_config.json"))


def checked(policy: Policy) -> Policy:
    """Check that the model can be found, and return the policy with its base's tokenizer if it has none.

    This runs before any sampling, so that a typo in the second name shows without waiting for the first model.
    """
    name = policy.source.model
    if policy.source.urls or name is None:
        return policy
    if Path(name).is_file():
        raise InputError(f"{name} is a file, but with --prompts A and B are models. For two files, leave it out.")
    if Path(name, "recipe.json").is_file() and not is_model_folder(name):
        raise InputError(f"The run in {name} hasn't saved its model yet. Name one of its checkpoints or rounds.")
    hub.snapshot_folder(name, None)
    base = hub.base_of(name)
    if base and not hub.model_file(name, "tokenizer_config.json"):  # PEFT saves an adapter without one.
        return replace(policy, source=replace(policy.source, tokenizer=base))
    return policy


def sample(policy: Policy, rows: Sequence[Row], seed: int, store: Store) -> list[MaybeSamples]:
    """Sample completions for the rows, and free the model's memory before returning."""
    samples = _sample(policy, rows, seed, store)
    gc.collect()
    return samples


def matchups_of(
    rows: Sequence[Row], of_a: Sequence[MaybeSamples], of_b: Sequence[MaybeSamples], rubric: AnyRubric | None, n: int
) -> list[Matchup]:
    """Pair up the samples. A prompt that failed for either model, as one that is too long, counts for neither."""
    matchups = []
    for row, a, b in zip(rows, of_a, of_b, strict=True):
        category, prompt = category_of(row.values), row.values.get("prompt")
        if isinstance(a, Samples) and isinstance(b, Samples):
            task = task_of_row(row.values, rubric)
            pairs = zip(a.completions, b.completions, strict=True)
            matchups += [Matchup(task, one.answer, other.answer, category, prompt) for one, other in pairs]
        else:
            cause = row.error or next(side.message for side in (a, b) if isinstance(side, Failure))
            matchups += [Matchup(Failure(cause), _NOT_SAMPLED, _NOT_SAMPLED, category, prompt)] * n
    return matchups


def cut_off(of_prompts: Sequence[MaybeSamples]) -> int:
    """Return how many completions were cut off at the token limit."""
    return sum(not each.finished for own in of_prompts if isinstance(own, Samples) for each in own.completions)


def _sample(policy: Policy, rows: Sequence[Row], seed: int, store: Store) -> list[MaybeSamples]:
    engine = loop.run(policy.source.connect())
    logger.info("Sampling from %s", engine.model)
    with ExitStack() as stack:
        if engine.identity() is None:
            store = stack.enter_context(closing(_separate_store(policy, store)))
        sampler = loop.run(Sampler.on(engine, policy, seed, store))
        return work_through([row.values for row in rows], sampler.sample, engine.concurrency)


def _separate_store(policy: Policy, store: Store) -> Store:
    """Return a store for this model's samples alone.

    Weights without an identity are recognized by a probe, which may confuse a model with its lightly trained successor.
    """
    key = key_of(["samples of", policy.source.model, policy.source.urls])
    store.put({key: True})  # A job with an empty store isn't kept for a second start.
    return Store(store.path.with_name(f"samples-{key.hex()}.sqlite"))
