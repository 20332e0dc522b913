"""A row's candidate completions: sampled, listed, or the two of a labelled pair."""

from dataclasses import dataclass, field
from typing import Any

from prometheus_reward.engines import Sampler, Samples
from prometheus_reward.errors import Failure
from prometheus_reward.jobs.context import Context
from prometheus_reward.judging import MAX_CANDIDATES
from prometheus_reward.rows import Group, MaybeAnswer, MaybeTask, answer_of, decoded
from prometheus_reward.tables import Row


@dataclass(frozen=True)
class Candidates:
    prompt: Any
    """As it goes into the output."""
    task: MaybeTask
    completions: list[Any] = field(default_factory=list)
    """As given, or if sampled in the form of the row's prompt."""
    answers: list[MaybeAnswer] = field(default_factory=list)
    samples: Samples | None = None

    @property
    def group(self) -> Group:
        return self.task, self.answers


async def candidates_of(context: Context, rows: list[Row]) -> list[Candidates]:
    if context.sampler:
        return await _sampled(context, context.sampler, rows)
    if "completions" in context.form:
        return [_candidates(context, row, listed(row.values.get("completions"))) for row in rows]
    return [_candidates(context, row, [row.values.get("chosen"), row.values.get("rejected")]) for row in rows]


def listed(value: Any) -> list[Any] | Failure:
    value = decoded(value)
    if not isinstance(value, list):
        return Failure('bad completions: it must be a list; in a CSV cell, a JSON list such as ["a", "b"]')
    if len(value) > MAX_CANDIDATES:
        return Failure(f"bad completions: a prompt has at most {MAX_CANDIDATES:,}")
    return value


async def _sampled(context: Context, sampler: Sampler, rows: list[Row]) -> list[Candidates]:
    async with context.turn_to_sample:
        all_samples = await sampler.sample([row.values for row in rows])
    results = []
    for row, samples in zip(rows, all_samples, strict=True):
        prompt = _prompt(row)
        if isinstance(samples, Failure):
            results.append(_candidates(context, row, samples))
            continue
        context.summary.counts["Samples cut off at the token limit"] += sum(not c.finished for c in samples.completions)
        completions = [each.text if isinstance(prompt, str) else [each.message] for each in samples.completions]
        answers: list[MaybeAnswer] = [each.answer for each in samples.completions]
        results.append(Candidates(prompt, context.task(row), completions, answers, samples))
    return results


def _candidates(context: Context, row: Row, completions: list[Any] | Failure) -> Candidates:
    prompt = _prompt(row)
    if isinstance(completions, Failure):
        return Candidates(prompt, Failure(row.error or completions.message))
    answers = [answer_of(completion, prompt, context.reasoning_opened) for completion in completions]
    return Candidates(prompt, context.task(row), completions, answers)


def _prompt(row: Row) -> Any:
    prompt = row.values.get("prompt")
    return str(prompt) if type(prompt) is int else prompt
