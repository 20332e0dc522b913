"""A row's candidate completions: sampled, listed, or the two of a labelled pair."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from prometheus_reward.engines import Sampler
from prometheus_reward.errors import Failure
from prometheus_reward.jobs.context import Context
from prometheus_reward.judging import MAX_CANDIDATES
from prometheus_reward.rows import Group, MaybeTask, answer_of, split_prompt
from prometheus_reward.tables import Row


@dataclass(frozen=True)
class Candidates:
    prompt: Any
    """As it goes into the output."""
    task: MaybeTask
    completions: list[Any]

    @property
    def group(self) -> Group:
        return self.task, [answer_of(completion) for completion in self.completions]


async def candidates_of(context: Context, rows: list[Row]) -> list[Candidates]:
    if context.sampler:
        return await _sampled(context, context.sampler, rows)
    if "completions" in context.form:
        return [_candidates(context, row, _prompt(row), listed(row.values.get("completions"))) for row in rows]
    return [_from_labelled_pair(context, row) for row in rows]


def listed(value: Any) -> list[Any] | Failure:
    if isinstance(value, str):  # A CSV cell.
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if not isinstance(value, list):
        return Failure('bad completions: it must be a list; in a CSV cell, a JSON list such as ["a", "b"]')
    if len(value) > MAX_CANDIDATES:
        return Failure(f"bad completions: a prompt has at most {MAX_CANDIDATES:,}")
    return value


async def _sampled(context: Context, sampler: Sampler, rows: list[Row]) -> list[Candidates]:
    prompts = [_prompt(row) for row in rows]
    results = []
    for row, prompt, samples in zip(rows, prompts, await sampler.sample(prompts), strict=True):
        if isinstance(samples, Failure):
            results.append(_candidates(context, row, prompt, samples))
        else:
            context.summary.counts["Samples cut off at the token limit"] += samples.finished.count(False)
            results.append(_candidates(context, row, prompt, samples.texts))
    return results


def _from_labelled_pair(context: Context, row: Row) -> Candidates:
    prompt, chosen, rejected = split_prompt(_prompt(row), row.values.get("chosen"), row.values.get("rejected"))
    return _candidates(context, row, prompt, [chosen, rejected])


def _candidates(context: Context, row: Row, prompt: Any, completions: list[Any] | Failure) -> Candidates:
    if isinstance(completions, Failure):
        return Candidates(prompt, Failure(row.error or completions.message), [])
    return Candidates(prompt, context.task(row, prompt=prompt), completions)


def _prompt(row: Row) -> Any:
    prompt = row.values.get("prompt")
    return str(prompt) if type(prompt) is int else prompt
