"""What training changed: the policy's completions on held-out prompts before and after, as the judge sees them."""

import dataclasses
import json
import logging
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prometheus_reward import Grade, InputError, Judge, Verdict
from prometheus_reward.errors import Failure
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.results import LOWEST_GRADE
from prometheus_reward.rewards import Sampled
from prometheus_reward.rows import AnyRubric, Conversation, MaybeTask, Turn, answer_of, messages_of, task_of_row
from prometheus_reward.runtime import Ranks, loop, short_digest, write_json
from prometheus_train.rank_zero import on_rank_zero

logger = logging.getLogger(__name__)
Row = dict[str, Any]

_SIDES = ("before", "after")
_EXAMPLES_SHOWN = 4
_NOT_SAMPLED = Failure("not sampled: the prompt is too long for the policy, or its engine failed")


def check_samples(samples: int) -> None:
    if samples < 1:
        raise InputError("`heldout_samples` must be at least 1.")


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


def report(judge: Judge, rubric: AnyRubric | None, rows: list[Row], folder: Path, *, win_rate: bool = False) -> None:
    """Grade each row's `before` and `after`, write heldout.json and print the result.

    Each is a `Sampled`, a completion of which only the text is known, or None if the prompt couldn't be sampled.
    """
    connected = connect(judge)
    rows = [row | {side: _with_answer(row[side], row, judge.reasoning_opened) for side in _SIDES} for row in rows]
    summary: dict[str, Any] = {"completions": len(rows)}
    counted = {}
    for side in _SIDES:
        grades = loop.run(connected.grade([(_task(row, rubric, side), row[side].answer) for row in rows]))
        rows = [
            row | {f"{side}_grade": grade.score, f"{side}_error": grade.error}
            for row, grade in zip(rows, grades, strict=True)
        ]
        counted[side] = [_counted_grade(grade) for grade in grades]
        summary[f"{side}_unjudged"] = sum(row[f"{side}_grade"] is None for row in rows)

    in_means = [i for i in range(len(rows)) if all(counted[side][i] is not None for side in _SIDES)]
    summary["left_out"] = len(rows) - len(in_means)
    for side in _SIDES:
        summary[f"{side}_grade"] = _mean([counted[side][i] for i in in_means])
        summary[f"{side}_unreadable"] = sum(rows[i][f"{side}_grade"] is None for i in in_means)
    if win_rate:
        chances = _chances_that_after_wins(connected, rubric, rows)
        summary |= {"win_rate": _mean(chances), "win_rate_left_out": chances.count(None)}
    written = [row | {side: row[side].completion for side in _SIDES} for row in rows]
    write_json(folder / "heldout.json", summary | {"rows": written})
    _log_examples(rows)
    _log_summary(summary)


def _with_answer(completion: Any, row: Row, reasoning_opened: bool) -> Sampled:
    if isinstance(completion, Sampled):
        return completion
    answer = _NOT_SAMPLED if completion is None else answer_of(completion, row["prompt"], reasoning_opened)
    return Sampled(completion, answer)


def _task(row: Row, rubric: AnyRubric | None, *sides: str) -> MaybeTask:
    """A missing completion is the row's fault, not the policy's."""
    if any(row[side].answer is _NOT_SAMPLED for side in sides):
        return _NOT_SAMPLED
    return task_of_row(row, rubric)


def _counted_grade(grade: Grade) -> float | None:
    """A completion that can't be read counts as the lowest, as in training. Left out, it would raise the mean."""
    return LOWEST_GRADE if grade.blame == "completion" else grade.score


def _chances_that_after_wins(judge: ConnectedJudge, rubric: AnyRubric | None, rows: list[Row]) -> list[float | None]:
    pairs = [(_task(row, rubric, *_SIDES), row["after"].answer, row["before"].answer) for row in rows]
    return [_counted_chance(verdict) for verdict in loop.run(judge.compare(pairs))]


def _counted_chance(verdict: Verdict) -> float | None:
    """A side that can't be read loses. Where it is unclear which, that is the trained policy's, as in training."""
    if verdict.blame != "completion":
        return verdict.p_a
    after_failed, before_failed = verdict.failures
    if not before_failed:
        return 0.0
    return 0.5 if after_failed else 1.0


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
    total, left_out = summary["completions"], summary["left_out"]
    logger.info("\nMean grade of %d held-out completions: %s before, %s after.", total - left_out, before, after)
    if left_out:
        logger.warning("%d of %d are left out of both means: the prompt or the judge failed.", left_out, total)
    unreadable = summary["before_unreadable"], summary["after_unreadable"]
    if any(unreadable):
        logger.warning("The judge can't read %d before and %d after. They count as the lowest grade.", *unreadable)
    if "win_rate" in summary:
        logger.info("Win rate against the starting policy: %s.", _shown(summary["win_rate"]))
        if uncompared := summary["win_rate_left_out"]:
            logger.warning("%d of %d are left out of the win rate: the prompt or the judge failed.", uncompared, total)


def _shown(value: float | None) -> str:
    return "none" if value is None else f"{value:.2f}"
