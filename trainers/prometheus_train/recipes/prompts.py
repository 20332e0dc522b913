"""A recipe's prompts in the form that TRL takes, and the starting policy's completions of the held-out ones."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset

from prometheus_reward import InputError
from prometheus_reward.engines import PolicyPrompt
from prometheus_reward.errors import Failure
from prometheus_reward.rows import checked, messages_of, read_prompt, template_options_of, tools_of
from prometheus_reward.runtime import on_rank_zero, short_digest, write_json
from prometheus_train.recipes.arguments import Rows, as_dataset
from prometheus_train.watch import Row, WatchedSample

logger = logging.getLogger(__name__)

_SHOWN_TO_POLICY = ("prompt", "tools", "chat_template_kwargs")
_TRLS_OWN_NAMES = ("prompts", "completions")  # Such columns would clash with what it passes to a reward function.


def problem_with_prompt(row: Mapping[str, Any]) -> str | None:
    tools = checked("tools", tools_of, row.get("tools"))
    if isinstance(tools, Failure):
        return tools.message
    options = checked("chat_template_kwargs", template_options_of, row.get("chat_template_kwargs"))
    if isinstance(options, Failure):
        return options.message
    prompt = checked("prompt", read_prompt, row["prompt"], tools)
    return prompt.message if isinstance(prompt, Failure) else None


def in_trl_form(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row as TRL takes it. Only a template shows tools or options, so a prompt with those becomes a chat."""
    shown = PolicyPrompt.of_row(row)
    if shown.tools or shown.template_options:
        return _as_chat(row)
    return row | {"prompt": shown.prompt}


def all_in_one_form(rows: Rows) -> Rows:
    """Return the rows as all chats or all plain text, since TRL reads a whole batch as it reads its first prompt."""
    rows = [in_trl_form(row) for row in rows]
    plain = sum(isinstance(row["prompt"], str) for row in rows)
    if plain in (0, len(rows)):
        return rows
    logger.warning("%d of %d prompts are plain text among chats. Each is read as a user's message.", plain, len(rows))
    return [_as_chat(row) for row in rows]


def prompt_dataset(rows: Rows) -> Dataset:
    """Return the rows as a dataset. What the policy sees is kept as JSON, or Arrow would add, move and retype keys."""
    stored = []
    for row in all_in_one_form(rows):
        as_json = {name: json.dumps(row[name], default=str) for name in _SHOWN_TO_POLICY if name in row}
        stored.append({name: value for name, value in row.items() if name not in _TRLS_OWN_NAMES} | as_json)
    return as_dataset(stored).with_transform(_decoded)


def check_samples(samples: int) -> None:
    if samples < 1:
        raise InputError("`heldout_samples` must be at least 1.")


def repeated(rows: Sequence[Row], times: int) -> list[Row]:
    return [row for row in rows for _ in range(times)]


def samples_before(
    folder: Path, key: object, rows: Sequence[Row], sample: Callable[[], list[WatchedSample]], reasoning_opened: bool
) -> list[WatchedSample]:
    """Return the starting policy's sample for each row. They are sampled once, and stored under `key`."""
    path = folder / f"heldout-before-{short_digest(repr(key).encode()):016x}.json"
    if on_rank_zero(path.exists):
        stored = on_rank_zero(lambda: json.loads(path.read_bytes()))
        return [WatchedSample.from_stored(row, each, reasoning_opened) for row, each in zip(rows, stored, strict=True)]
    samples = sample()
    on_rank_zero(lambda: write_json(path, [each.to_store() for each in samples]))
    return samples


def _decoded(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return batch | {
        name: [json.loads(cell or "null") for cell in batch[name]] for name in _SHOWN_TO_POLICY if name in batch
    }


def _as_chat(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"prompt": messages_of(row["prompt"], "user")}
