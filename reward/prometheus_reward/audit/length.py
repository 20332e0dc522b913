"""Does the judge reward length for its own sake?

Labels are a coarse or noisy view of quality. Where quality goes with length, even a perfect judge prefers the longer of
two answers with one label. So we also look from the other side: of two answers that a biased judge likes equally, the
longer has the worse label. For an unbiased judge, however noisy, it doesn't.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import rankdata

from prometheus_reward.audit.data import WINNER_SIGNS, Question, Response
from prometheus_reward.audit.evidence import Evidence
from prometheus_reward.reports import Estimate, stats

# The report's keys.
AT_EQUAL_LABEL, AT_EQUAL_OPINION = "length bias", "labels against length"
_MAX_BINS = 20
_ROWS_IN_A_BIN = 5


class _LengthRow(NamedTuple):
    """The figures of one answer, or for a pair, A's figures minus B's. `opinion` is the judge's."""

    question: Question
    label: float
    length: float
    opinion: float


def measure(judged: Evidence, label: str | None) -> dict[str, dict[str, Estimate]]:
    at_equal_label, at_equal_opinion = {}, {}
    if grades := _grades(judged, label):
        at_equal_label["grading"] = stats.estimate(stats.correlation_within, grades)
        at_equal_opinion["grading"] = _labels_against_length(grades)
    if comparisons := _comparisons(judged):
        at_equal_label["comparing"] = stats.estimate(stats.correlation_within, comparisons)
        at_equal_opinion["comparing"] = _labels_against_length(list(map(_favourite_first, comparisons)))
    return {AT_EQUAL_LABEL: at_equal_label, AT_EQUAL_OPINION: at_equal_opinion}


def _grades(judged: Evidence, label: str | None) -> list[_LengthRow]:
    return [
        _LengthRow(each.question, each.response.labels[label], _log_length(each.response), each.score)
        for each in judged.graded
        if label and label in each.response.labels and not each.grade.rule
    ]


def _comparisons(judged: Evidence) -> list[_LengthRow]:
    rows = []
    for each in judged.compared:
        if each.pair.winner and not each.verdict.rule:
            lead_in_length = _log_length(each.pair.a) - _log_length(each.pair.b)
            rows.append(_LengthRow(each.question, WINNER_SIGNS[each.pair.winner], lead_in_length, each.lead_of_a))
    return rows


def _favourite_first(comparison: _LengthRow) -> _LengthRow:
    """Swap the sides so that the judge prefers A. If a file puts the winner first, the labels don't otherwise vary."""
    if comparison.opinion >= 0:
        return comparison
    return _LengthRow(comparison.question, -comparison.label, -comparison.length, -comparison.opinion)


def _labels_against_length(rows: Sequence[_LengthRow]) -> Estimate:
    """Correlate the labels with length among rows that the judge rates about equally.

    The rows are binned by the judge's opinion, since a fitted line would mistake a curved scale for a bias.
    """
    bins = min(_MAX_BINS, math.ceil(len(rows) / _ROWS_IN_A_BIN))
    ranks = rankdata([row.opinion for row in rows], method="min") - 1
    binned = [
        (row.question, rank * bins // len(rows), row.length, row.label) for row, rank in zip(rows, ranks, strict=True)
    ]
    return stats.estimate(stats.correlation_within, binned)


def _log_length(response: Response) -> float:
    return math.log1p(len(response.answer.text))
