"""The starting policy's completions of the held-out prompts, which a resumed run could no longer sample."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_reward import InputError
from prometheus_reward.runtime import short_digest, write_json
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.watch import Row, Sample


def check_samples(samples: int) -> None:
    if samples < 1:
        raise InputError("`heldout_samples` must be at least 1.")


def repeated(rows: Sequence[Row], times: int) -> list[Row]:
    return [row for row in rows for _ in range(times)]


def samples_before(
    folder: Path, key: object, rows: Sequence[Row], sample: Callable[[], list[Sample]], reasoning_opened: bool
) -> list[Sample]:
    """One for each row. They are sampled once, and stored under `key`."""
    path = folder / f"heldout-before-{short_digest(repr(key).encode()):016x}.json"
    if on_rank_zero(path.exists):
        stored = on_rank_zero(lambda: json.loads(path.read_bytes()))
        return [Sample.from_stored(row, each, reasoning_opened) for row, each in zip(rows, stored, strict=True)]
    samples = sample()
    on_rank_zero(lambda: write_json(path, [each.to_store() for each in samples]))
    return samples
