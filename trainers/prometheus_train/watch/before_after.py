"""Compares the trained policy with the starting policy on the held-out prompts, as `versus` compares two sides."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from prometheus_reward.errors import Failure
from prometheus_reward.runtime import Ranks
from prometheus_reward.versus import JudgedMatchup, Matchup, category_of, judge_matchups, report_of
from prometheus_train.watch.graders import JudgeGrader
from prometheus_train.watch.samples import WatchedSample

logger = logging.getLogger(__name__)

_EXAMPLES_LOGGED = 4


def compare(
    grader: JudgeGrader, before: Sequence[WatchedSample], after: Sequence[WatchedSample]
) -> list[JudgedMatchup]:
    """Judge the samples against each other, with the trained policy as side A. Every rank must call this."""
    ranks = Ranks()
    matchups = [
        Matchup(new.task(grader.rubric), new.answer, old.answer, category_of(new.row))
        for old, new in zip(before, after, strict=True)
    ]
    return ranks.gather_from(lambda: judge_matchups(grader.connected, ranks.share(matchups), in_training=True))


def summary_of(outcomes: Sequence[JudgedMatchup], pairwise: bool) -> dict[str, Any]:
    """Return the judge's figures for heldout.json."""
    report = report_of(outcomes, names=("the trained policy", "the starting policy"))
    counted = [outcome for outcome in outcomes if outcome.scores]
    summary: dict[str, Any] = {"completions": len(outcomes), "left_out": len(outcomes) - len(counted)}
    for side, index in (("before", 1), ("after", 0)):
        summary[f"{side}_grade"] = _mean([outcome.scores[index] for outcome in outcomes if outcome.scores])
        summary[f"{side}_unjudged"] = sum(_grades(outcome)[side].score is None for outcome in outcomes)
        summary[f"{side}_unreadable"] = sum(_grades(outcome)[side].score is None for outcome in counted)
    gain = report["grades"]["difference"]
    summary |= {"gain": gain["value"], "gain_interval": [gain["low"], gain["high"]]}
    if pairwise:
        chances = [outcome.chance for outcome in outcomes if outcome.chance is not None]
        summary |= {"win_rate": _mean(chances), "win_rate_left_out": len(outcomes) - len(chances)}
    return summary | {"versus": report}


def rows_of(
    outcomes: Sequence[JudgedMatchup], before: Sequence[WatchedSample], after: Sequence[WatchedSample]
) -> list[dict[str, Any]]:
    rows = []
    for outcome, old, new in zip(outcomes, before, after, strict=True):
        row = new.row | {"before": old.completion, "after": new.completion}
        for side, grade in _grades(outcome).items():
            row |= {f"{side}_grade": grade.score, f"{side}_error": grade.error}
        rows.append(row)
    return rows


def log_examples(outcomes: Sequence[JudgedMatchup]) -> None:
    stride = max(1, len(outcomes) // _EXAMPLES_LOGGED)
    for outcome in outcomes[::stride][:_EXAMPLES_LOGGED]:
        matchup = outcome.matchup
        if isinstance(matchup.task, Failure):
            continue
        logger.info("\nPrompt: %.300r", matchup.task.prompt.turns[-1].text)
        for (side, grade), answer in zip(_grades(outcome).items(), (matchup.b, matchup.a), strict=True):
            text = answer.message if isinstance(answer, Failure) else answer.text
            logger.info("  %-6s %s  %.300r", side, "none" if grade.score is None else f"{grade.score:.2f}", text)


def _grades(outcome: JudgedMatchup) -> dict[str, Any]:
    return {"before": outcome.grade_b, "after": outcome.grade_a}


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
