"""What an operation works with, and what it must provide."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from prometheus_reward.engines import Sampler
from prometheus_reward.errors import Failure, InputError
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.rows import MaybeAnswer, MaybeTask, Rubric, answer_of, task_of_row
from prometheus_reward.tables import Row

OutputRow = dict[str, Any]
Form = Sequence[str]
"""A set of columns that an operation can work from."""


@dataclass(frozen=True)
class Context:
    judge: ConnectedJudge
    rubric: Rubric | None
    sampler: Sampler | None
    column_names: Sequence[str]
    """Those of the user's table."""
    form: Form
    summary: Summary
    reasoning_opened: bool = False

    def task(self, row: Row) -> MaybeTask:
        if row.error:
            return Failure(row.error)
        return task_of_row(row.values, self.rubric)

    def answer(self, row: Row, column: str) -> MaybeAnswer:
        return answer_of(row.values.get(column), row.values.get("prompt"), self.reasoning_opened)


@dataclass(frozen=True)
class Result:
    """What comes of one input row."""

    output: list[OutputRow]
    error: str | None


class Operation(Protocol):
    def forms(self, sampling: bool) -> Sequence[Form]:
        """In order of preference."""

    def added_columns(self, form: Form) -> Sequence[str]:
        """The columns that it writes, which the input must not have."""

    async def run(self, context: Context, rows: list[Row]) -> list[Result]: ...


def refuse_to_overwrite(given: Container[str], added: Iterable[str]) -> None:
    for name in added:
        if name in given:
            raise InputError(f"The output would overwrite the input's column {name!r}. Rename or remove that column.")
