"""Running work in batches, several at a time, with a progress bar and with the results in input order."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from rich import progress

from prometheus_reward.backends import JudgeOptions, options_that_affect_results
from prometheus_reward.engines import Policy, Sampler
from prometheus_reward.errors import InputError, JudgeError
from prometheus_reward.jobs.context import Context, Operation, OutputRow, Result, refuse_to_overwrite, renamed
from prometheus_reward.jobs.pairs import twin_columns
from prometheus_reward.jobs.summary import Summary
from prometheus_reward.jobs.workspace import workspace
from prometheus_reward.judging import connect
from prometheus_reward.rows import ColumnMap, RubricChoice
from prometheus_reward.runtime import by_budget, in_batches, loop, stderr
from prometheus_reward.tables import Columns, Row, Table, check_output, open_table, write_rows

logger = logging.getLogger(__name__)

CANDIDATES_A_BATCH = 128
_MIN_ROWS_TO_FAIL_JOB = 32  # With fewer rows, a majority of errors may be bad luck.
_ITEMS_PER_BATCH = 64
_MIN_BATCHES_IN_FLIGHT = 4


@dataclass(frozen=True)
class Files:
    """A job's input and output, as the command line gives them."""

    source: str
    output: str
    column: list[str] | None = None
    split: str | None = None
    subset: str | None = None
    overwrite: bool = False


def run_job(
    operation: Operation, files: Files, judge: JudgeOptions, choice: RubricChoice, policy: Policy | None = None
) -> None:
    """Run an operation over a table, write the output, and log a summary.

    Finished judgments and samples are stored by their content, so a job that is started again reuses them.
    """
    check_output(files.output)
    rubric = choice.load()
    column_map = ColumnMap.of(files.column, choice)
    output_names = {name: path for name, path in column_map.paths.items() if name in operation.columns_to_rename()}
    input_paths = {name: path for name, path in column_map.paths.items() if name not in output_names}
    columns = Columns(operation.forms(sampling=policy is not None), ColumnMap(input_paths, choice))
    table = open_table(files.source, columns, files.split, files.subset)
    if "criteria" in table.found.values():  # The user's checklists have the name of our results for them.
        output_names.setdefault("criteria", "judge_criteria")
    added_columns = operation.added_columns(table.form)
    written = [name for name in (output_names.get(name, name) for name in added_columns) if name]
    refuse_to_overwrite(table.names, written, can_rename=operation.columns_to_rename())
    if len(set(written)) < len(written):
        raise InputError(f"--column gives two results the same name. They would be: {', '.join(written)}.")
    # This is logged now, since the summary may be days away.
    logged = [*table.reading, f"Rubric: {table.rubric_in_words:.200}"]
    logger.info("\n".join(logged))
    job_settings = [
        type(operation).__name__,
        operation,
        replace(files, overwrite=False),
        options_that_affect_results(judge),
        rubric,
        policy,
        *filter(None, [choice.negative_points]),  # Left out if unset, so that stored jobs keep their keys.
    ]

    with workspace(files.source, files.output, job_settings, files.overwrite, judge.cache_path) as space:
        sampler = None if policy is None else loop.run(Sampler.open(policy, judge.seed, space.store))
        connected = connect(judge, space.store)
        summary = Summary()
        context = Context(
            connected, rubric, sampler, table.names, table.form, summary, judge.reasoning_opened, output_names
        )
        with closing(records(operation, context, table.rows, table.length)) as output:
            write_rows(output, space.draft, files.output, _column_types(table, added_columns, output_names))
        for sentence in table.reading:
            if sentence not in logged:
                logger.info(sentence)
        logger.info("%s", connected.in_words(table.rubric_in_words))
        logger.info("\n".join(summary.lines(connected.tally, connected.cache.hits)))
        if summary.failed == summary.rows:
            raise JudgeError("No row could be judged. The causes are above.")
    if summary.rows >= _MIN_ROWS_TO_FAIL_JOB and summary.failed > summary.rows / 2:
        # This is raised once the output is in place, since its errors say what to fix and its other rows are right.
        raise JudgeError(f"{summary.failed:,} of the {summary.rows:,} rows have an error. The causes are above.")


def records(
    operation: Operation, context: Context, rows: Iterator[Row], length: int | None
) -> Generator[OutputRow, None, None]:
    """Yield the operation's output rows in input order, holding only a few batches at a time."""
    in_flight: deque[tuple[list[Row], Future[list[Result]]]] = deque()
    bar = _progress_bar()
    bar_task = bar.add_task("", total=length)

    def finish_oldest_batch() -> Iterator[OutputRow]:
        batch, future = in_flight[0]
        for row, result in zip(batch, future.result(), strict=True):
            context.summary.add_row(row.position, result.error)
            yield from result.output
        in_flight.popleft()
        bar.advance(bar_task, len(batch))

    try:
        with bar:
            for batch in by_budget(rows, lambda row: _candidate_count(context, row), CANDIDATES_A_BATCH):
                in_flight.append((batch, loop.submit(operation.run(context, batch))))
                if len(in_flight) >= context.batches_in_flight:
                    yield from finish_oldest_batch()
            while in_flight:
                yield from finish_oldest_batch()
    finally:
        for _, future in in_flight:
            future.cancel()


def work_through[Item, Output](
    items: Sequence[Item], work: Callable[[list[Item]], Awaitable[list[Output]]], concurrency: int
) -> list[Output]:
    """Run `work` on batches of the items, enough at once to keep a model busy, and return the results in order."""
    slots = asyncio.Semaphore(max(_MIN_BATCHES_IN_FLIGHT, concurrency))
    with _progress_bar() as bar:
        bar_task = bar.add_task("", total=len(items))

        async def run_batch(batch: list[Item]) -> list[Output]:
            async with slots:
                results = await work(batch)
            bar.advance(bar_task, len(batch))
            return results

        batches = loop.run(loop.gather(map(run_batch, in_batches(items, _ITEMS_PER_BATCH))))
    return [result for batch in batches for result in batch]


def _column_types(table: Table, added_columns: Sequence[str], output_names: Mapping[str, str]) -> dict[str, Any]:
    """Return the output's Arrow types for Parquet, which can't infer one where all values are null."""
    import pyarrow as pa

    result_types = {
        **dict.fromkeys(["score", "reward", "p_a"], pa.float64()),
        **dict.fromkeys(["probs", "rewards"], pa.list_(pa.float64())),
        **dict.fromkeys(["rule", "error", "winner"], pa.string()),
        "best": pa.int64(),
        "unread": pa.list_(pa.struct({"index": pa.int64(), "cause": pa.string()})),
        **dict.fromkeys(["feedback", "appeals", "appeals_a", "appeals_b"], pa.list_(pa.string())),
    }
    # `pairs` may rewrite these, and swaps the values of twin columns, whose types may differ.
    rewritten = {
        "prompt",
        "tools",
        "chat_template_kwargs",
        "reward_gap",
        "completion",
        *renamed(dict.fromkeys(added_columns), output_names),
        *twin_columns(table.names),
    }
    kept = {name: kind for name, kind in table.types.items() if name not in rewritten}
    return kept | renamed({name: result_types[name] for name in added_columns if name in result_types}, output_names)


def _candidate_count(context: Context, row: Row) -> int:
    if context.sampler:
        return context.sampler.sampling.n
    completions = row.values.get("completions")
    return max(1, len(completions)) if isinstance(completions, list) else 1


def _progress_bar() -> progress.Progress:
    return progress.Progress(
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
