"""What training changed: the policy's completions on held-out prompts before and after, as the judge sees them."""

import dataclasses
import json
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prometheus_reward import Judge
from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import Conversation, Turn, WeightedRubrics, answer_of, messages_of, task_of_row
from prometheus_reward.runtime import Ranks, in_batches, loop, short_digest, write_json
from prometheus_train.rank_zero import on_rank_zero

logger = logging.getLogger(__name__)
Row = dict[str, Any]

_SIDES = ("before", "after")
_EXAMPLES_SHOWN = 4


def completions_before(folder: Path, key: object, sample: Callable[[], list[Any]]) -> list[Any]:
    """The starting policy's completions. They are stored under `key`, since a resumed run no longer has that policy."""
    path = folder / f"heldout-before-{short_digest(repr(key).encode()):016x}.json"
    if on_rank_zero(path.exists):
        return [_from_stored(each) for each in on_rank_zero(lambda: json.loads(path.read_bytes()))]
    completions = sample()
    if Ranks().rank == 0:
        write_json(path, [_to_store(completion) for completion in completions])
    return completions


def _to_store(sampled: Sampled | None) -> dict[str, Any] | None:
    if sampled is None:
        return None
    if isinstance(sampled.answer, Failure):
        return {"completion": sampled.completion, "error": sampled.answer.message}
    return {"completion": sampled.completion, "answer": [dataclasses.asdict(turn) for turn in sampled.answer.turns]}


def _from_stored(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored  # Release 0.1.0 stored the completion alone.
    if "error" in stored:
        return Sampled(stored["completion"], Failure(stored["error"]))
    turns = [Turn(**turn | {"tool_calls": tuple(turn["tool_calls"])}) for turn in stored["answer"]]
    return Sampled(stored["completion"], Conversation(tuple(turns)))


def report(judge: Judge, rubrics: WeightedRubrics, rows: list[Row], folder: Path, *, win_rate: bool = False) -> None:
    """Grade each row's `before` and `after`, write heldout.json and print the result.

    Each is a `Sampled`, or a completion of which only the text is known.
    """
    connected = connect(judge)
    rows = [row | {side: _with_answer(row[side], row, judge.reasoning_opened) for side in _SIDES} for row in rows]
    summary: dict[str, Any] = {"completions": len(rows)}
    for side in _SIDES:
        grades = _grades(connected, rubrics, rows, side)
        rows = [row | {f"{side}_grade": grade} for row, grade in zip(rows, grades, strict=True)]
        summary[f"{side}_grade"] = _mean(grades)
        summary[f"{side}_unjudged"] = grades.count(None)
    if win_rate:
        summary["win_rate"] = _mean(_chances_that_after_wins(connected, rubrics, rows))
    written = [row | {side: row[side].completion for side in _SIDES} for row in rows]
    write_json(folder / "heldout.json", summary | {"rows": written})
    _log_examples(rows)
    _log_summary(summary)


def _with_answer(completion: Any, row: Row, reasoning_opened: bool) -> Sampled:
    if isinstance(completion, Sampled):
        return completion
    return Sampled(completion, answer_of(completion, row["prompt"], reasoning_opened))


def _grades(judge: ConnectedJudge, rubrics: WeightedRubrics, rows: list[Row], side: str) -> list[float | None]:
    answers = [(task_of_row(row, rubric), row[side].answer) for row in rows for rubric in rubrics.rubrics]
    return _weighted_by_row([grade.score for grade in loop.run(judge.grade(answers))], rubrics)


def _chances_that_after_wins(judge: ConnectedJudge, rubrics: WeightedRubrics, rows: list[Row]) -> list[float | None]:
    pairs = [
        (task_of_row(row, rubric), row["after"].answer, row["before"].answer)
        for row in rows
        for rubric in rubrics.rubrics
    ]
    return _weighted_by_row([comparison.p_a for comparison in loop.run(judge.compare(pairs))], rubrics)


def _weighted_by_row(values: list[float | None], rubrics: WeightedRubrics) -> list[float | None]:
    """From a value for each row and rubric to one for each row."""
    return [rubrics.mean(of_one_row) for of_one_row in in_batches(values, len(rubrics.rubrics))]


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _log_examples(rows: list[Row]) -> None:
    stride = max(1, len(rows) // _EXAMPLES_SHOWN)
    for row in rows[::stride][:_EXAMPLES_SHOWN]:
        logger.info("\nPrompt: %.300r", messages_of(row["prompt"], "user")[-1]["content"])
        for side in _SIDES:
            answer = row[side].answer
            text = answer.message if isinstance(answer, Failure) else answer.text
            logger.info("  %-6s %s  %.300r", side, _shown(row[f"{side}_grade"]), text)


def _log_summary(summary: dict[str, Any]) -> None:
    before, after = _shown(summary["before_grade"]), _shown(summary["after_grade"])
    logger.info("\nMean grade of %d held-out completions: %s before, %s after.", summary["completions"], before, after)
    if unjudged := summary["before_unjudged"] + summary["after_unjudged"]:
        logger.warning("%d completions could not be judged and are left out of the means.", unjudged)
    if "win_rate" in summary:
        logger.info("Win rate against the starting policy: %s.", _shown(summary["win_rate"]))


def _shown(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"
