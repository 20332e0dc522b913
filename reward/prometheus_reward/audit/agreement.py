"""Does the judge agree with the labels?"""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from prometheus_reward.audit import stats
from prometheus_reward.audit.evidence import Compared, Evidence, Graded
from prometheus_reward.audit.stats import Estimate
from prometheus_reward.judging import DEFAULT_MIN_GAP
from prometheus_reward.results import TIE_BAND

_CORRELATIONS = {"Pearson": stats.pearson, "Spearman": stats.spearman, "Kendall": stats.kendall}
_BINS = 10
_MAX_CATEGORIES = 100
_WORST = 8


def of_grades(evidence: Evidence, bare: Evidence, label: str) -> dict[str, Any]:
    """Correlations with one label column."""
    graded, unreferenced = ([each for each in e.graded if label in each.response.labels] for e in (evidence, bare))

    def correlations(
        rows: Sequence[Graded], value: Callable[[Graded], float] = lambda each: each.score
    ) -> dict[str, Estimate]:
        table = [(each.question, value(each), each.response.labels[label]) for each in rows]
        return {name: stats.estimate(statistic, table) for name, statistic in _CORRELATIONS.items()}

    readings = {
        "expected grade": correlations(graded),
        "one sampled grade": correlations(graded, lambda g: g.sampled[0]),
    }
    if any(len(each.sampled) > 1 for each in graded):
        readings["mean of sampled grades"] = correlations(graded, lambda each: statistics.fmean(each.sampled))
    if unreferenced:
        readings["expected grade, without the reference"] = correlations(unreferenced)
    categories = _by_category(graded, lambda each: each.response.category)
    return {"readings": readings, "categories": {name: correlations(rows) for name, rows in categories.items()}}


def of_pairs(evidence: Evidence, bare: Evidence) -> dict[str, Any]:
    labelled = [each for each in evidence.compared if each.pair.winner]
    if not labelled:
        return {}

    def by_grading(value: Callable[[Graded], float], tie_within: float) -> dict[str, Estimate]:
        sides = [(each, *evidence.grades_of(each.pair)) for each in labelled]
        return _accuracy([(each, value(a) - value(b), tie_within) for each, a, b in sides if a and b])

    readings = {
        "comparing": _accuracy_of_verdicts(labelled),
        "expected grade": by_grading(lambda each: each.score, 4 * DEFAULT_MIN_GAP),
        "one sampled grade": by_grading(lambda each: each.sampled[0], 0),
    }
    if bare.compared:
        readings["comparing, without the reference"] = _accuracy_of_verdicts(bare.compared)
    categories = _by_category(labelled, lambda each: each.pair.a.category)
    return {
        "readings": readings,
        "categories": {name: _accuracy_of_verdicts(rows) for name, rows in categories.items()},
        "calibration": _calibration([each for each in labelled if each.pair.winner != "tie"]),
    }


def worst_disagreements(evidence: Evidence, label: str | None) -> list[dict[str, Any]]:
    """Grades furthest from their labels in rank, and the surest wrong verdicts."""
    graded = [each for each in evidence.graded if label in each.response.labels]
    labels = [each.response.labels[label or ""] for each in graded]
    distance = abs(rankdata([each.score for each in graded]) - rankdata(labels))
    found = [
        _example(
            graded[i].response.task.prompt,
            [graded[i].response.text],
            f"{labels[i]:.3g}",
            f"{graded[i].score:.2f}",
            graded[i].grade.feedback,
        )
        for i in np.argsort(-distance, kind="stable")[:_WORST]
        if distance[i] > len(graded) / 4
    ]
    wrong = [each for each in evidence.compared if {each.pair.winner, each.verdict.winner} == {"A", "B"}]
    return found + [
        _example(
            c.pair.a.task.prompt,
            [c.pair.a.text, c.pair.b.text],
            f"{c.pair.winner} wins",
            f"p(A) = {c.p_a:.2f}",
            c.verdict.feedback,
        )
        for c in sorted(wrong, key=lambda each: -abs(each.p_a - 0.5))[:_WORST]
    ]


def _example(prompt: str, responses: list[str], label: str, judged: str, critiques: list[str]) -> dict[str, Any]:
    return {"prompt": prompt, "responses": responses, "label": label, "judge": judged, "critiques": critiques}


def _accuracy_of_verdicts(rows: Sequence[Compared]) -> dict[str, Estimate]:
    return _accuracy([(each, each.p_a - 0.5, TIE_BAND) for each in rows])


def _accuracy(rows: Sequence[tuple[Compared, float, float]]) -> dict[str, Estimate]:
    """From A's lead in each pair, and how small a lead counts as a tie."""
    signs = {"A": 1, "B": -1, "tie": 0, None: 0}
    table = [(each.question, lead, abs(lead) <= band, signs[each.pair.winner]) for each, lead, band in rows]
    return {
        "without ties": stats.mean(
            [(prompt, stats.concordance(lead, sign)) for prompt, lead, _, sign in table if sign]
        ),
        "with ties": stats.mean(
            [(prompt, sign == (0 if tied else np.sign(lead))) for prompt, lead, tied, sign in table]
        ),
    }


def _calibration(rows: Sequence[Compared]) -> dict[str, Any]:
    # Each pair counts from both sides, since files that put the winner first would otherwise fill only one half.
    table = [
        (each.question, p, won)
        for each in rows
        for p, won in ((each.p_a, each.pair.winner == "A"), (1 - each.p_a, each.pair.winner == "B"))
    ]
    p, won = (np.array([row[column] for row in table], dtype=float) for column in (1, 2))
    return {
        "expected calibration error": stats.estimate(_calibration_error, table),
        "Brier score": stats.mean([(each.question, (each.p_a - (each.pair.winner == "A")) ** 2) for each in rows]),
        "bins": [
            {"predicted": float(p[inside].mean()), "observed": float(won[inside].mean()), "n": int(inside.sum())}
            for inside in (_bin(p) == index for index in np.unique(_bin(p)))
        ],
    }


def _calibration_error(p: Any, won: Any) -> float:
    return float(np.abs(np.bincount(_bin(p), p - won)).sum() / len(p))


def _bin(p: Any) -> Any:
    return np.minimum(p * _BINS, _BINS - 1).astype(int)


def _by_category(rows: Sequence[Any], category: Callable[[Any], str | None]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for row in rows:
        if (name := category(row)) is not None:
            found.setdefault(name, []).append(row)
    return dict(sorted(sorted(found.items(), key=lambda item: -len(item[1]))[:_MAX_CATEGORIES]))
