"""Do answers win as often as the judge's probabilities say?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prometheus_reward.audit.evidence import Compared
from prometheus_reward.reports import stats

_BINS = 10


def calibration(compared: Sequence[Compared]) -> dict[str, Any]:
    """Of pairs whose label names a winner."""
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
    return np.minimum(probabilities * _BINS, _BINS - 1).astype(int)
