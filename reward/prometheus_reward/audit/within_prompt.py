"""Does the judge order one prompt's responses as the labels do? Training uses nothing else of a grade."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prometheus_reward.audit.data import Question
from prometheus_reward.audit.evidence import Graded
from prometheus_reward.reports import Estimate, grouped, stats

# The report's keys.
SAME_ORDER, BEST_PICKED, BEST_BY_CHANCE = "pairs in the labelled order", "best picked", "best picked by chance"


class _Group(NamedTuple):
    """The distinct answers to one question under one rubric."""

    question: Question
    scores: Any
    labels: Any


def measure(labelled: Sequence[Graded], label: str) -> dict[str, Estimate]:
    """Return how well the grades order each prompt's answers. Each prompt counts once, unless its labels all tie."""
    groups = [group for group in _groups(labelled, label) if np.ptp(group.labels) > 0]
    # It takes k - 1 comparisons to order k answers, and the other pairs mostly follow from them.
    comparisons = sum(len(group.labels) - 1 for group in groups)
    return {
        SAME_ORDER: stats.share([(group.question, _same_order(group)) for group in groups], trials=comparisons),
        BEST_PICKED: stats.share([(group.question, _best_picked(group)) for group in groups]),
        BEST_BY_CHANCE: stats.mean([(group.question, _is_top(group.labels).mean()) for group in groups], (0, 1)),
    }


def _groups(labelled: Sequence[Graded], label: str) -> list[_Group]:
    by_question = grouped(((each.question, each.response.task.rubric), each) for each in labelled)
    groups = []
    for (question, _), rows in by_question.items():
        # An answer has several rows if several people labelled it.
        by_answer = grouped(((each.response.task, each.response.answer), each) for each in rows)
        scores = [copies[0].score for copies in by_answer.values()]
        labels = [statistics.fmean(each.response.labels[label] for each in copies) for copies in by_answer.values()]
        groups.append(_Group(question, np.round(scores, stats.DIGITS), np.round(labels, stats.DIGITS)))
    return groups


def _same_order(group: _Group) -> float:
    """Return the share of differently labelled pairs that the judge orders as labelled. A tie counts as half."""
    in_order, pairs = 0.0, 0
    for score, label in zip(group.scores, group.labels, strict=True):
        scores_of_worse = group.scores[group.labels < label]
        in_order += (scores_of_worse < score).sum() + (scores_of_worse == score).sum() / 2
        pairs += len(scores_of_worse)
    return in_order / pairs


def _best_picked(group: _Group) -> float:
    """Return the chance that the judge's pick has the top label, if it breaks its ties at random."""
    return float(_is_top(group.labels)[_is_top(group.scores)].mean())


def _is_top(values: Any) -> Any:
    return values == values.max()
