"""What a job works with, and how its rows become tasks and candidates."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_reward.engines import Sampler
from prometheus_reward.errors import Failure
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.judging import MAX_CANDIDATES, ConnectedJudge
from prometheus_reward.rows import MaybeTask, Rubric, split_prompt, task_of_row
from prometheus_reward.tables import Row


@dataclass(frozen=True)
class Context:
    judging: ConnectedJudge
    rubric: Rubric | None
    sampler: Sampler | None
    found: dict[str, str]
    """The user's name for each column that we read."""
    form: Sequence[str]
    summary: Summary

    def task(self, row: Row, **values: Any) -> MaybeTask:
        return Failure(row.error) if row.error else task_of_row(row.values | values, self.rubric)


@dataclass(frozen=True)
class Candidates:
    prompt: Any
    task: MaybeTask
    texts: list[Any]


async def groups_of(context: Context, rows: list[Row]) -> list[Candidates]:
    """Each row's candidates: sampled, listed, or the two of a labelled pair."""
    prompts: list[Any] = [str(prompt) if type(prompt := row.values.get("prompt")) is int else prompt for row in rows]
    candidates: list[list[Any] | Failure]
    if context.sampler:
        sampled = await context.sampler.sample(prompts)
        candidates = [each if isinstance(each, Failure) else each.texts for each in sampled]
        cut = sum(each.finished.count(False) for each in sampled if not isinstance(each, Failure))
        context.summary.counts["Samples cut off at the token limit"] += cut
    elif "completions" in context.form:
        candidates = [listed(row.values.get("completions")) for row in rows]
    else:
        split = [
            split_prompt(p, r.values.get("chosen"), r.values.get("rejected"))
            for p, r in zip(prompts, rows, strict=True)
        ]
        prompts, candidates = [prompt for prompt, *_ in split], [pair for _, *pair in split]
    return [
        Candidates(prompt, Failure(row.error or texts.message), [])
        if isinstance(texts, Failure)
        else Candidates(prompt, context.task(row, prompt=prompt), texts)
        for row, prompt, texts in zip(rows, prompts, candidates, strict=True)
    ]


def listed(value: Any) -> list[Any] | Failure:
    if isinstance(value, str):  # A CSV cell.
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list):
        return Failure('bad completions: it must be a list; in a CSV cell, a JSON list such as ["a", "b"]')
    if len(value) > MAX_CANDIDATES:
        return Failure(f"bad completions: a prompt has at most {MAX_CANDIDATES:,}")
    return value
