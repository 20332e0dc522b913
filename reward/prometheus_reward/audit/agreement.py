"""Does the judge agree with the labels?"""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from prometheus_reward.audit import within_prompt
from prometheus_reward.audit.data import WINNER_SIGNS
from prometheus_reward.audit.evidence import GRADE_TIE_BAND, Compared, Evidence, Graded
from prometheus_reward.reports import Estimate, grouped, stats
from prometheus_reward.results import TIE_BAND

_CORRELATIONS = {"Pearson": stats.pearson, "Spearman": stats.spearman, "Kendall": stats.kendall}
_MAX_CATEGORIES = 100
_MAX_EXAMPLES = 8
_CALIBRATION_BINS = 10


def measure(evidence: Evidence, unreferenced: Evidence, label_names: Sequence[str]) -> dict[str, Any]:
    """Return the report's section on agreement. Its plot and its worst grades use the first label column.

    `unreferenced` is the evidence from judging the same rows without their reference answers.
    """
    points, worst_grades = [], []
    if label_names:
        label = label_names[0]
        labelled = _with_label(evidence, label)
        points = [(each.response.labels[label], each.score) for each in labelled]
        worst_grades = _worst_grades(labelled, label)
    return {
        "grades": {name: _of_grades(evidence, unreferenced, name) for name in label_names},
        "pairs": _of_pairs(evidence, unreferenced),
        "criteria": _of_criteria(evidence),
        "points": points,
        "worst": worst_grades + _worst_comparisons(evidence.compared),
    }


def _of_grades(evidence: Evidence, unreferenced: Evidence, label: str) -> dict[str, Any]:
    """Return how the grades agree with one label column: within a prompt, and as correlations over all rows."""

    def correlations(graded: Sequence[Graded], reading: Callable[[Graded], float]) -> dict[str, Estimate]:
        rows = [(each.question, reading(each), each.response.labels[label]) for each in graded]
        return {name: stats.estimate(statistic, rows) for name, statistic in _CORRELATIONS.items()}

    labelled = _with_label(evidence, label)
    readings = {
        "expected grade": correlations(labelled, _expected_grade),
        "one sampled grade": correlations(labelled, _first_sampled_grade),
    }
    if any(len(each.sampled) > 1 for each in labelled):
        readings["mean of sampled grades"] = correlations(labelled, lambda each: statistics.fmean(each.sampled))
    if labelled_unreferenced := _with_label(unreferenced, label):
        readings["expected grade, without the reference"] = correlations(labelled_unreferenced, _expected_grade)
    categories = _by_category(labelled, lambda each: each.response.category)
    return {
        "within a prompt": within_prompt.measure(labelled, label),
        "readings": readings,
        "categories": {name: correlations(graded, _expected_grade) for name, graded in categories.items()},
    }


def _of_criteria(evidence: Evidence) -> dict[str, Any]:
    """Return how often the judge and the label agree on a criterion: overall, and for the commonest criteria."""
    agreements = [
        (criterion.text, each.question, (criterion.met > 0.5) == label)
        for each in evidence.graded
        for criterion, label in zip(each.grade.criteria, each.response.criterion_labels, strict=False)
        if label is not None
    ]
    if not agreements:
        return {}

    def figures(rows: Sequence[tuple[str, Any, bool]]) -> dict[str, Any]:
        accuracy = stats.share([(question, agrees) for _, question, agrees in rows])
        return {"as labelled": sum(agrees for _, _, agrees in rows), "accuracy": accuracy}

    by_criterion = _by_category(agreements, lambda row: row[0])
    return {"all": figures(agreements), "each": {text: figures(rows) for text, rows in by_criterion.items()}}


def _of_pairs(evidence: Evidence, unreferenced: Evidence) -> dict[str, Any]:
    """Return how often comparing and grading pick the labelled winner, and how well comparisons are calibrated."""
    labelled = [each for each in evidence.compared if each.pair.winner]
    if not labelled:
        return {}

    def accuracy_of_grading(reading: Callable[[Graded], float], tie_band: float) -> dict[str, Estimate]:
        leads = []
        for each in labelled:
            if sides := evidence.grades_of(each.pair):
                a, b = sides
                leads.append((each, reading(a) - reading(b)))
        return _accuracy(leads, tie_band)

    readings = {
        "comparing": accuracy_of_comparing(labelled),
        "expected grade": accuracy_of_grading(_expected_grade, GRADE_TIE_BAND),
        "one sampled grade": accuracy_of_grading(_first_sampled_grade, tie_band=0),
    }
    if unreferenced.compared:
        readings["comparing, without the reference"] = accuracy_of_comparing(unreferenced.compared)
    categories = _by_category(labelled, lambda each: each.pair.a.category)
    return {
        "readings": readings,
        "categories": {name: accuracy_of_comparing(compared) for name, compared in categories.items()},
        "calibration": _calibration([each for each in labelled if each.pair.winner != "tie"]),
    }


def accuracy_of_comparing(labelled: Sequence[Compared]) -> dict[str, Estimate]:
    return _accuracy([(each, each.lead_of_a) for each in labelled], TIE_BAND)


def _accuracy(leads: Sequence[tuple[Compared, float]], tie_band: float) -> dict[str, Estimate]:
    """Return the accuracy, given A's lead in each labelled pair. "Without ties" leaves out pairs labelled as ties."""
    without_ties, with_ties = [], []
    for each, lead in leads:
        assert each.pair.winner is not None
        labelled_sign = WINNER_SIGNS[each.pair.winner]
        judged_sign = 0 if abs(lead) <= tie_band else np.sign(lead)
        with_ties.append((each.question, judged_sign == labelled_sign))
        if each.pair.winner != "tie":
            without_ties.append((each.question, stats.concordance(lead, labelled_sign)))
    return {"without ties": stats.share(without_ties), "with ties": stats.share(with_ties)}


def _calibration(compared: Sequence[Compared]) -> dict[str, Any]:
    """Return how well the win probabilities match the labels. Every pair must have a labelled winner."""
    predictions, squared_errors = [], []
    for each in compared:
        a_won = each.pair.winner == "A"
        # Each pair counts from both sides, since files that put the winner first would otherwise fill only one half.
        predictions += [(each.question, each.p_a, a_won), (each.question, 1 - each.p_a, not a_won)]
        squared_errors.append((each.question, (each.p_a - a_won) ** 2))

    predicted = np.array([p for _, p, _ in predictions], dtype=float)
    observed = np.array([won for _, _, won in predictions], dtype=float)
    bins = _bin_of(predicted)
    return {
        "expected calibration error": stats.estimate(_calibration_error, predictions),
        "Brier score": stats.mean(squared_errors, (0, 1)),
        "bins": [
            {
                "predicted": float(predicted[bins == index].mean()),
                "observed": float(observed[bins == index].mean()),
                "n": int((bins == index).sum()),
            }
            for index in np.unique(bins)
        ],
    }


def _calibration_error(predicted: Any, observed: Any) -> float:
    error_of_each_bin = np.bincount(_bin_of(predicted), weights=predicted - observed)
    return float(np.abs(error_of_each_bin).sum() / len(predicted))


def _bin_of(probabilities: Any) -> Any:
    return np.minimum(probabilities * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)


def _worst_grades(labelled: Sequence[Graded], label: str) -> list[dict[str, Any]]:
    """Return examples of the grades whose rank is furthest from their label's, if by over a quarter of the rows."""
    labels = [each.response.labels[label] for each in labelled]
    distances = abs(rankdata([each.score for each in labelled]) - rankdata(labels))
    furthest = np.argsort(-distances, kind="stable")[:_MAX_EXAMPLES]
    worst = [labelled[i] for i in furthest if distances[i] > len(labelled) / 4]
    return [
        {
            "prompt": each.response.prompt_text,
            "responses": [each.response.answer_text],
            "label": f"{each.response.labels[label]:.3g}",
            "judge": f"{each.score:.2f}",
            "critiques": each.grade.feedback,
        }
        for each in worst
    ]


def _worst_comparisons(compared: Sequence[Compared]) -> list[dict[str, Any]]:
    """Return examples of the most confident verdicts for the labelled loser."""
    wrong = [each for each in compared if {each.pair.winner, each.verdict.winner} == {"A", "B"}]
    wrong.sort(key=lambda each: abs(each.lead_of_a), reverse=True)
    return [
        {
            "prompt": each.pair.a.prompt_text,
            "responses": [each.pair.a.answer_text, each.pair.b.answer_text],
            "label": f"{each.pair.winner} wins",
            "judge": f"p(A) = {each.p_a:.2f}",
            "critiques": each.verdict.feedback,
        }
        for each in wrong[:_MAX_EXAMPLES]
    ]


def _with_label(evidence: Evidence, label: str) -> list[Graded]:
    return [each for each in evidence.graded if label in each.response.labels]


def _expected_grade(graded: Graded) -> float:
    return graded.score


def _first_sampled_grade(graded: Graded) -> float:
    return graded.sampled[0]


def _by_category[T](rows: Sequence[T], category_of: Callable[[T], str | None]) -> dict[str, list[T]]:
    """Group the rows by category, and return the largest categories in alphabetical order."""
    categories = grouped((name, row) for row in rows if (name := category_of(row)) is not None)
    largest = sorted(categories, key=lambda name: len(categories[name]), reverse=True)[:_MAX_CATEGORIES]
    return {name: categories[name] for name in sorted(largest)}
