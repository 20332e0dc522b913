"""What all operations share: their interface, their context, and each row's given or sampled candidate completions."""

import asyncio
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from prometheus_reward.engines import Sampler, Samples
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.judging import MAX_CANDIDATES, ConnectedJudge
from prometheus_reward.rows import AnyRubric, Group, MaybeAnswer, MaybeTask, answer_of, decoded, task_of_row
from prometheus_reward.tables import Row

OutputRow = dict[str, Any]
Form = Sequence[str]
"""A set of columns that an operation can work from."""

_BATCHES_TO_FILL_A_GPU = 4


@dataclass(frozen=True)
class Context:
    judge: ConnectedJudge
    rubric: AnyRubric | None
    sampler: Sampler | None
    column_names: Sequence[str]
    """The names of the columns in the user's table."""
    form: Form
    summary: Summary
    reasoning_opened: bool = False
    output_names: Mapping[str, str] = field(default_factory=dict)
    """The user's name for a column of results, or "" for one that is not to be written."""

    @property
    def batches_in_flight(self) -> int:
        """How many batches to run at once, so that the judge has work while the policy samples the next ones."""
        judging = _batches_to_keep_busy(self.judge.concurrency)
        if self.sampler is None:
            return judging
        if self.judge.concurrency == self.sampler.engine.concurrency == 1:
            return 1  # Both are in this process, where they take turns on one device.
        return judging + self._batches_sampling

    @cached_property
    def turn_to_sample(self) -> asyncio.Semaphore:
        """Limits how many batches sample at once, or the policy would take them all and then wait for the judge."""
        return asyncio.Semaphore(self._batches_sampling)

    @property
    def _batches_sampling(self) -> int:
        assert self.sampler is not None
        return max(_batches_to_keep_busy(self.sampler.engine.concurrency), _BATCHES_TO_FILL_A_GPU)

    def task(self, row: Row) -> MaybeTask:
        if row.error:
            return Failure(row.error)
        return task_of_row(row.values, self.rubric)

    def answer(self, row: Row, column: str) -> MaybeAnswer:
        return answer_of(row.values.get(column), row.values.get("prompt"), self.reasoning_opened)


@dataclass(frozen=True)
class Result:
    """The output rows that one input row gave, and its error if it had one."""

    output: list[OutputRow]
    error: str | None


class Operation(Protocol):
    """What a command does with each batch of rows."""

    def forms(self, sampling: bool) -> Sequence[Form]:
        """Return the sets of input columns that the operation can work from, in order of preference."""

    def added_columns(self, form: Form) -> Sequence[str]:
        """Return the columns that the operation writes, which the input must not have."""

    def columns_to_rename(self) -> Sequence[str]:
        """Return the output columns that the user may give another name."""

    async def run(self, context: Context, rows: list[Row]) -> list[Result]: ...


@dataclass(frozen=True)
class Candidates:
    """The completions of one prompt, among which the judge chooses."""

    prompt: Any
    """The prompt as it goes into the output."""
    task: MaybeTask
    completions: list[Any] = field(default_factory=list)
    """The completions as given. Sampled ones are text if the prompt is text, and otherwise messages."""
    answers: list[MaybeAnswer] = field(default_factory=list)
    samples: Samples | None = None

    @property
    def group(self) -> Group:
        return self.task, self.answers


async def candidates_of(context: Context, rows: list[Row]) -> list[Candidates]:
    """Return each row's candidates, which are sampled from the policy if there is one, or else read from the row."""
    if context.sampler:
        return await _sampled(context, context.sampler, rows)
    if "completions" in context.form:
        return [_candidates(context, row, listed(row.values.get("completions"))) for row in rows]
    return [_candidates(context, row, [row.values.get("chosen"), row.values.get("rejected")]) for row in rows]


def listed(value: Any) -> list[Any] | Failure:
    """Return the list in a `completions` cell, which may be JSON text, or a failure if it is no list or too long."""
    value = decoded(value)
    if not isinstance(value, list):
        return Failure('bad completions: it must be a list; in a CSV cell, a JSON list such as ["a", "b"]')
    if len(value) > MAX_CANDIDATES:
        return Failure(f"bad completions: a prompt has at most {MAX_CANDIDATES:,}")
    return value


def renamed[T](cells: Mapping[str, T], output_names: Mapping[str, str]) -> dict[str, T]:
    """Return the cells under the user's names for them, without those that are renamed to ""."""
    return {new: cell for name, cell in cells.items() if (new := output_names.get(name, name))}


def refuse_to_overwrite(given: Container[str], added: Iterable[str], can_rename: Container[str] = ()) -> None:
    if taken := [name for name in added if name in given]:
        flags = " ".join(f"--column {name}=judge_{name}" for name in taken)
        can_keep = all(name in can_rename for name in taken)
        fix = f"To keep yours, give ours another name, as with {flags}." if can_keep else "Rename or remove yours."
        raise InputError(f"The output would overwrite the input's column {' and '.join(map(repr, taken))}. {fix}")


def _batches_to_keep_busy(concurrency: int) -> int:
    return 1 + concurrency // 2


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
