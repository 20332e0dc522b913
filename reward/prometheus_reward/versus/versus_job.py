"""The `versus` job: get matchups from two files or two models, judge them, and write the report."""

import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from prometheus_reward.backends import JudgeOptions, options_that_affect_results, source_of
from prometheus_reward.engines import Policy
from prometheus_reward.errors import InputError, JudgeError, SettingNeeded
from prometheus_reward.jobs import Files, work_through
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.reports import refuse_to_replace, render, report_job
from prometheus_reward.rows import ColumnMap, RubricChoice
from prometheus_reward.runtime import Store, digest, printable
from prometheus_reward.tables import Columns, Table, open_table, write_table
from prometheus_reward.versus import models, sides
from prometheus_reward.versus.matchups import JudgedMatchup, Matchup, outcomes_of
from prometheus_reward.versus.presentation import in_words, section_of
from prometheus_reward.versus.report import Report, report_of, row_of
from prometheus_reward.versus.sides import FORMS, OPTIONAL_COLUMNS, Side, read_side

logger = logging.getLogger(__name__)

_ROWS_FILE = "matchups.jsonl"


def versus_files(a: Files, b: Files, options: JudgeOptions, choice: RubricChoice) -> None:
    """Compare two files of completions. Write the report into the folder `a.output`, and print the result."""
    if a.source == b.source == "-":
        raise InputError("Only one of A and B can be standard input.")
    rubric = choice.load()
    (of_a, table_a), (of_b, table_b) = (_read(files, choice, options.reasoning_opened) for files in (a, b))
    matchups = sides.matchups_of(of_a, of_b, rubric)
    if not matchups:
        raise InputError(
            f"{a.source} and {b.source} have no prompt in common. The whole conversation must be the same, with its "
            f"system text and tools.\nA has, for one, {_example_prompt(of_a)}\nB has, for one, {_example_prompt(of_b)}"
        )
    inputs = {"a": _file_in_report(a, of_a, of_b), "b": _file_in_report(b, of_b, of_a)}
    identity = [inputs, [digest(repr(matchup).encode()).hex() for matchup in matchups]]
    rubric_in_words = "; ".join(dict.fromkeys(table.rubric_in_words for table in (table_a, table_b)))
    _run(a, identity, options, lambda store: (matchups, {"inputs": inputs, "rubric": rubric_in_words}))


def versus_models(a: Policy, b: Policy, prompts: Files, options: JudgeOptions, choice: RubricChoice) -> None:
    """Compare two models on the prompts. Only one model is in memory at a time, and the judge is loaded last."""
    rubric = choice.load()
    table = _open(prompts, [["prompt"]], choice)
    rows = list(table.rows)
    logger.info("\n".join(table.reading))
    a, b = models.checked(a), models.checked(b)
    identity = [a, b, replace(prompts, overwrite=False), rubric]

    def sample_both(store: Store) -> tuple[list[Matchup], Report]:
        if source_of(options).urls:
            connect(options, store)  # A served judge takes no memory here, and a wrong address shows at once.
        of_a, of_b = (models.sample(policy, rows, options.seed, store) for policy in (a, b))
        return models.matchups_of(rows, of_a, of_b, rubric, a.sampling.n), {
            "inputs": {"a": _model_in_report(a, of_a), "b": _model_in_report(b, of_b)},
            "rubric": table.rubric_in_words,
            "sampling": a.sampling,
            "prompts_from": printable(prompts.source),
        }

    _run(prompts, identity, options, sample_both)


def _run(
    files: Files, identity: object, options: JudgeOptions, prepare: Callable[[Store], tuple[list[Matchup], Report]]
) -> None:
    """Judge the matchups and write the report. `prepare` returns them, with what the report says of their source."""
    rows_file = Path(files.output).expanduser() / _ROWS_FILE
    refuse_to_replace(rows_file, files.overwrite)
    with report_job(files, ["versus", identity, options_that_affect_results(options)], options.cache_path) as job:
        matchups, about_inputs = prepare(job.store)
        judge = connect(options, job.store)
        logger.info("Judging %d matchups", len(matchups))
        outcomes = _outcomes(judge, matchups)

        report = job.report = report_of(outcomes)
        report.update(judge=judge.model, judged_with=judge.settings_in_words)
        report.update(settings=judge.settings, seed=options.seed, **about_inputs)
        report["summary"] = [*in_words(report), *_inputs_in_words(report)]
        section = section_of(report, report["summary"])
        job.page = render("prometheus_reward.versus/report.html.jinja", report=report, section=section)
    write_table(map(row_of, outcomes), rows_file)
    logger.info("\nA: %s\nB: %s", report["inputs"]["a"]["source"], report["inputs"]["b"]["source"])
    logger.info("%s", judge.in_words(report["rubric"]))
    logger.info("\n%s\nReport: %s\nRows: %s", "\n".join(report["summary"]), job.page_file, rows_file)


def _open(files: Files, forms: Sequence[Sequence[str]], choice: RubricChoice) -> Table:
    columns = Columns(forms, ColumnMap.of(files.column, choice), OPTIONAL_COLUMNS)
    return open_table(files.source, columns, files.split, files.subset)


def _read(files: Files, choice: RubricChoice, reasoning_opened: bool) -> tuple[Side, Table]:
    if models.is_model_folder(files.source):
        raise InputError(f"{files.source} is a model. To compare two models, give them prompts with --prompts FILE.")
    table = _open(files, FORMS, choice)
    try:
        side = read_side(table, choice.load(), reasoning_opened)
    except SettingNeeded as error:
        raise SettingNeeded(f"In {files.source}: {error}") from None
    logger.info("%s: %s", files.source, " ".join(table.reading))
    if len(side.skipped) > side.rows / 2:
        raise InputError(
            f"{len(side.skipped):,} of the {side.rows:,} rows of {files.source} can't be read, first {side.skipped[0]}"
        )
    return side, table


def _example_prompt(side: Side) -> str:
    prompt = min(side.entries, key=repr)
    return " ".join(f"{turn.role}: {turn.text!r:.200}" for turn in prompt.turns[:3])


def _outcomes(judge: ConnectedJudge, matchups: Sequence[Matchup]) -> list[JudgedMatchup]:
    """Judge the matchups. Raise once most have an error, since the rest would not be representative."""
    errors: list[str] = []

    async def judge_batch(batch: list[Matchup]) -> list[JudgedMatchup]:
        outcomes = await outcomes_of(judge, batch)
        errors.extend(outcome.error for outcome in outcomes if outcome.error)
        if len(errors) > len(matchups) / 2:
            raise JudgeError(
                f"Stopped without a report: {len(errors):,} of the {len(matchups):,} matchups have an error, "
                f"such as: {statistics.mode(errors)}."
            )
        return outcomes

    return work_through(matchups, judge_batch, judge.concurrency)


def _file_in_report(files: Files, own: Side, other: Side) -> dict[str, Any]:
    unmatched = sorted(prompt.turns[-1].text for prompt in own.entries if prompt not in other.entries)
    return {
        "source": printable(files.source),
        "rows": own.rows,
        "skipped_rows": len(own.skipped),
        "first_skipped": next(iter(own.skipped), None),
        "unmatched_prompts": len(unmatched),
        "first_unmatched": next(iter(unmatched), None),
    }


def _model_in_report(policy: Policy, samples: Sequence[models.MaybeSamples]) -> dict[str, Any]:
    source = " at ".join(filter(None, [policy.source.model, *policy.source.urls]))
    return {"source": printable(source), "cut_off": models.cut_off(samples)}


def _inputs_in_words(report: Report) -> Iterator[str]:
    for side, name in report["names"].items():
        own = report["inputs"][side]
        if count := own.get("unmatched_prompts"):
            yield f"Prompts that only {name} has, left out: {count:,}, such as {own['first_unmatched']!r:.100}."
        if count := own.get("skipped_rows"):
            yield f"Rows of {name} that can't be read, left out: {count:,}, first {own['first_skipped']:.300}."
        if count := own.get("cut_off"):
            yield f"Completions of {name} that --max-tokens cut off: {count:,}. They are judged as they are."
