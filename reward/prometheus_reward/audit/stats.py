"""Statistics with bootstrap intervals. What the data don't define is None, never a made-up figure."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import krippendorff
import numpy as np
from scipy import stats

MIN_ROWS = 3
MIN_PROMPTS_FOR_INTERVAL = 10  # With fewer, luck alone can give an interval of no width.
_RESAMPLES = 500
Statistic = Callable[..., float]


@dataclass(frozen=True)
class Estimate:
    value: float | None
    low: float | None
    high: float | None
    """With `low`, the 95% interval from resampling whole prompts."""
    n: int

    def above(self, threshold: float) -> bool:
        """Whether the whole interval lies above the threshold."""
        return self.low is not None and self.low > threshold

    def below(self, threshold: float) -> bool:
        return self.high is not None and self.high < threshold

    def __str__(self) -> str:
        if self.value is None:
            return "undefined"
        if self.low is None:
            return f"{self.value:.2f}"
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


def estimate(statistic: Statistic, rows: Sequence[tuple[Any, ...]]) -> Estimate:
    """Each row is its prompt, then the statistic's arguments. A prompt's rows are resampled together."""
    if len(rows) < MIN_ROWS:
        return Estimate(None, None, None, len(rows))
    prompts, *rest = zip(*rows, strict=True)
    columns = [np.array(column, dtype=float) for column in rest]
    rows_by_prompt: dict[Hashable, list[int]] = {}
    for index, prompt in enumerate(prompts):
        rows_by_prompt.setdefault(prompt, []).append(index)
    clusters = list(map(np.array, rows_by_prompt.values()))

    def of_prompts(chosen: Sequence[int]) -> float:
        indexes = np.concatenate([clusters[int(each)] for each in chosen])
        return float(statistic(*(column[indexes] for column in columns)))

    with warnings.catch_warnings(action="ignore"):  # Constant resamples warn, and give NaN.
        all_prompts = np.arange(len(clusters))
        value = of_prompts(all_prompts.tolist())
        if not math.isfinite(value):
            return Estimate(None, None, None, len(rows))
        if len(clusters) < MIN_PROMPTS_FOR_INTERVAL:
            return Estimate(value, None, None, len(rows))
        bootstrap = stats.bootstrap(
            [all_prompts], of_prompts, n_resamples=_RESAMPLES, vectorized=False, method="percentile", rng=0
        )
    low, high = np.nanpercentile(bootstrap.bootstrap_distribution, [2.5, 97.5])
    return Estimate(value, float(low), float(high), len(rows))


def mean(rows: Sequence[tuple[Hashable, float]]) -> Estimate:
    return estimate(np.mean, rows)


def pearson(x: Any, y: Any) -> float:
    return math.nan if _constant(x, y) else float(stats.pearsonr(x, y).statistic)


def spearman(x: Any, y: Any) -> float:
    return math.nan if _constant(x, y) else float(stats.spearmanr(x, y).statistic)


def kendall(x: Any, y: Any) -> float:
    return math.nan if _constant(x, y) else float(stats.kendalltau(x, y).statistic)


def correlation_within(group: Any, x: Any, y: Any) -> float:
    """Pearson's, after taking each group's own means away."""
    _, index, counts = np.unique(group, return_inverse=True, return_counts=True)

    def centred(values: Any) -> Any:
        group_means = np.bincount(index, weights=values) / counts
        return values - group_means[index]

    return pearson(centred(x), centred(y))


def alpha(repeats: Any) -> float:
    """Krippendorff's, ordinal, over whole grades with a row for each response."""
    if _constant(repeats):
        return math.nan
    return float(krippendorff.alpha(np.transpose(repeats), level_of_measurement="ordinal"))


def concordance(x: float, y: float) -> float:
    """1 if two differences point the same way, 0 if opposite ways, and a half if either is a tie."""
    return float(np.sign(round(x, 9)) * np.sign(round(y, 9)) + 1) / 2


def _constant(*columns: Any) -> bool:
    """Whether any column is constant, up to floating-point noise."""
    return any(np.ptp(column) < 1e-9 for column in columns)
