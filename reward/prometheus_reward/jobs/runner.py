"""Running an operation over a table: streamed, several batches in flight, results in input order."""

import functools
import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from rich import progress

from prometheus_reward.engines import Policy, Sampler
from prometheus_reward.errors import JudgeError
from prometheus_reward.jobs.context import Context
from prometheus_reward.jobs.operations import Operation, Record, Result, refuse_clash
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.jobs.workspace import workspace
from prometheus_reward.judging import JudgeOptions, connect, options_that_affect_results
from prometheus_reward.rows import DEFAULT_RUBRIC, RUBRIC_COLUMNS, Rubric
from prometheus_reward.runtime import Store, by_budget, loop, stderr
from prometheus_reward.tables import Columns, Row, Table, check_output, open_table, write_rows

logger = logging.getLogger(__name__)
_JUDGMENTS_A_BATCH = 128


@dataclass(frozen=True)
class Files:
    source: str
    output: str
    column: list[str] | None = None
    split: str | None = None
    subset: str | None = None
    overwrite: bool = False


def run_job(
    operation: Operation, files: Files, judge: JudgeOptions, rubric_name: str | None, policy: Policy | None = None
) -> None:
    """Finished judgments and samples are stored by content, so a second start replays them and carries on."""
    check_output(files.output)
    rubric = None if rubric_name is None else Rubric.load(rubric_name)
    columns = Columns.mapped(operation.forms(bool(policy)), files.column or [])
    table = open_table(files.source, columns, files.split, files.subset)
    refuse_clash(table.names, operation.reserves(table.form))
    decisive = [
        type(operation).__name__,
        operation,
        replace(files, overwrite=False),
        options_that_affect_results(judge),
        rubric,
        policy,
    ]

    with workspace(files.source, files.output, decisive, files.overwrite, judge.cache) as space:
        context = _context(judge, rubric, policy, table, space.store)
        own_rubrics = next((table.found[name] for name in RUBRIC_COLUMNS if name in table.found), None)
        used = rubric_name or (f"the column {own_rubrics!r}, else " if own_rubrics else "") + DEFAULT_RUBRIC
        kept = {name: kind for name, kind in table.types.items() if name not in ("prompt", "chosen", "rejected")}
        added = {name: kind for name, kind in _result_types().items() if name in operation.reserves(table.form)}
        write_rows(records(operation, context, table.rows, table.length), space.draft, files.output, kept | added)
        report(context, f"{used:.200}")


def _result_types() -> dict[str, Any]:
    """The Arrow types of the columns that we add, which Parquet can't infer where all values are null."""
    import pyarrow as pa

    return {
        **dict.fromkeys(["score", "reward", "p_a"], pa.float64()),
        **dict.fromkeys(["probs", "rewards"], pa.list_(pa.float64())),
        **dict.fromkeys(["rule", "error", "winner"], pa.string()),
        "best": pa.int64(),
        "feedback": pa.list_(pa.string()),
    }


def _context(judge: JudgeOptions, rubric: Rubric | None, policy: Policy | None, table: Table, store: Store) -> Context:
    sampler = None if policy is None else loop.run(Sampler.open(policy, judge.seed, store))
    return Context(connect(judge, store), rubric, sampler, table.found, table.form, Summary())


def report(context: Context, rubric: str) -> None:
    """Print the summary, and fail if no row could be judged."""
    judging, summary = context.judging, context.summary
    settings = judging.settings
    logger.info(
        "Judge %s, feedbacks %d, layout %s. Rubric: %s",
        judging.engine.model,
        settings.feedbacks,
        settings.layout,
        rubric,
    )
    logger.info("\n".join(summary.lines(judging.tally, judging.cache.hits)))
    if summary.failed == summary.rows:
        raise JudgeError("No row could be judged. The causes are above.")


def records(operation: Operation, context: Context, rows: Iterator[Row], length: int | None) -> Iterator[Record]:
    """The output rows, in input order, holding only a few batches at a time."""
    engines = [context.judging.engine, *([context.sampler.engine] if context.sampler else [])]
    window = 1 + max(engine.concurrency for engine in engines) // 2
    flying: deque[tuple[list[Row], Future[list[Result]]]] = deque()
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("rows"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task("", total=length)

    def land() -> Iterator[Record]:
        batch, future = flying[0]
        for row, result in zip(batch, future.result(), strict=True):
            context.summary.add_row(row.position, result.error)
            yield from result.records
        flying.popleft()
        bar.advance(task, len(batch))

    try:
        with bar:
            for batch in by_budget(rows, functools.partial(_judgments, context), _JUDGMENTS_A_BATCH):
                flying.append((batch, loop.submit(operation.run(context, batch))))
                if len(flying) >= window:
                    yield from land()
            while flying:
                yield from land()
    finally:
        for _, future in flying:
            future.cancel()


def _judgments(context: Context, row: Row) -> int:
    listed: Any = row.values.get("completions")
    return context.sampler.sampling.n if context.sampler else max(1, len(listed)) if isinstance(listed, list) else 1
