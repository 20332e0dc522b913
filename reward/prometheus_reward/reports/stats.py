"""Statistics with 95% intervals over prompts. What the data don't define is None, never a made-up figure."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import krippendorff
import numpy as np
from scipy import stats

MIN_ROWS = 3
MIN_PROMPTS_FOR_INTERVAL = 10  # With fewer, luck alone can give an interval of no width.
DIGITS = 9
NOISE = 10**-DIGITS  # A smaller difference is floating-point noise.
_RESAMPLES = 500
_TAIL = 0.025  # On each side of a 95% interval.
Statistic = Callable[..., float]


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval from `low` to `high`, in which all rows of a prompt count as one draw."""

    value: float | None
    low: float | None
    high: float | None
    n: int

    def above(self, threshold: float) -> bool:
        """Return whether the whole interval lies above the threshold."""
        return self.low is not None and self.low > threshold

    def below(self, threshold: float) -> bool:
        return self.high is not None and self.high < threshold

    def __str__(self) -> str:
        return self._in_words(".2f", if_undefined="undefined")

    def signed(self) -> str:
        return self._in_words("+z.2f", if_undefined="an unknown amount")

    def percent(self) -> str:
        return self._in_words(".1%", if_undefined="unknown")

    def _in_words(self, form: str, if_undefined: str) -> str:
        if self.value is None:
            return if_undefined
        if self.low is None:
            return f"{self.value:{form}}"
        return f"{self.value:{form}} ({self.low:{form}} to {self.high:{form}})"


def grouped[K: Hashable, V](pairs: Iterable[tuple[K, V | None]]) -> dict[K, list[V]]:
    """Return the values that each key comes with, in their order. A pair whose value is None is left out."""
    groups: dict[K, list[V]] = {}
    for key, value in pairs:
        if value is not None:
            groups.setdefault(key, []).append(value)
    return groups


def estimate(statistic: Statistic, rows: Sequence[tuple[Any, ...]]) -> Estimate:
    """Return a statistic of (prompt, *arguments) rows, with a bootstrap interval from resampling whole prompts."""
    if len(rows) < MIN_ROWS:
        return Estimate(None, None, None, len(rows))
    prompts, *rest = zip(*rows, strict=True)
    columns = [np.array(column, dtype=float) for column in rest]
    rows_by_prompt = grouped((prompt, index) for index, prompt in enumerate(prompts))
    clusters = list(map(np.array, rows_by_prompt.values()))

    def statistic_of(chosen: Sequence[int]) -> float:
        indexes = np.concatenate([clusters[int(each)] for each in chosen])
        return float(statistic(*(column[indexes] for column in columns)))

    with warnings.catch_warnings(action="ignore"):  # Constant resamples warn, and give NaN.
        all_prompts = np.arange(len(clusters))
        value = statistic_of(all_prompts.tolist())
        if not math.isfinite(value):
            return Estimate(None, None, None, len(rows))
        if len(clusters) < MIN_PROMPTS_FOR_INTERVAL:
            return Estimate(value, None, None, len(rows))
        bootstrap = stats.bootstrap(
            [all_prompts], statistic_of, n_resamples=_RESAMPLES, vectorized=False, method="percentile", rng=0
        )
    low, high = np.nanquantile(bootstrap.bootstrap_distribution, [_TAIL, 1 - _TAIL])
    return Estimate(value, float(low), float(high), len(rows))


def mean(
    rows: Sequence[tuple[Hashable, float]], bounds: tuple[float, float] = (-math.inf, math.inf), best_of: int = 1
) -> Estimate:
    """Return the mean of (prompt, value) rows, with Student's interval clipped to the values' `bounds`.

    A bootstrap interval would be too narrow for a few dozen prompts.
    If the rows are the `best_of` several candidates, the interval holds for all at once (Bonferroni's correction).
    """
    if len(rows) < MIN_ROWS:
        return Estimate(None, None, None, len(rows))
    value, residuals = _mean_and_residuals(rows)
    if len(residuals) < MIN_PROMPTS_FOR_INTERVAL:
        return Estimate(value, None, None, len(rows))
    half = margin(residuals, _TAIL / best_of)
    return Estimate(value, max(bounds[0], value - half), min(bounds[1], value + half), len(rows))


def mean_of_prompts(
    values: Collection[float], bounds: tuple[float, float] = (-math.inf, math.inf), best_of: int = 1
) -> Estimate:
    """Return the `mean` of one value for each prompt. The estimate has a value even under `MIN_ROWS` prompts."""
    return replace(mean(list(enumerate(values)), bounds, best_of), value=fmean(values) if values else None)


def share(rows: Sequence[tuple[Hashable, float]], trials: int | None = None) -> Estimate:
    """Return the mean of values from 0 to 1, with the Clopper-Pearson interval, which has a width even at 0 and 1.

    A prompt's rows aren't independent, so the interval is for the number of trials that would vary as much as the
    prompts do (Korn and Graubard's method). If a row sums up several trials, pass their total as `trials`.
    """
    if len(rows) < MIN_ROWS:
        return Estimate(None, None, None, len(rows))
    value, residuals = _mean_and_residuals(rows)
    prompts = len(residuals)
    effective_trials: float = prompts
    if prompts >= MIN_PROMPTS_FOR_INTERVAL and not _constant(residuals):
        standard_error = margin(residuals, _TAIL) / stats.norm.isf(_TAIL)
        effective_trials = np.clip(value * (1 - value) / standard_error**2, prompts, trials or len(rows))
    hits, misses = value * effective_trials, (1 - value) * effective_trials
    low = stats.beta.ppf(_TAIL, hits, misses + 1) if hits else 0
    high = stats.beta.isf(_TAIL, hits + 1, misses) if misses else 1
    return Estimate(value, float(low), float(high), len(rows))


def rate(values: Sequence[float], among: int = 1) -> Estimate:
    """Return the mean of one value from 0 to 1 for each prompt, with an interval however few or alike they are.

    It is Jeffreys's interval, extended to values between 0 and 1: half a prompt is added at each end, and the beta
    distribution has the mean and the variance of the Bayesian bootstrap. Unlike `share`, it narrows with ties.
    If the rate is one `among` several, the intervals hold for all at once (Bonferroni's correction).
    """
    prompts, tail = len(values), _TAIL / among
    if not prompts:
        return Estimate(None, None, None, 0)
    value = math.fsum(values) / prompts
    padded, weights = np.array([*values, 0, 1]), [1] * prompts + [0.5, 0.5]
    centre = np.average(padded, weights=weights)
    variance = np.average((padded - centre) ** 2, weights=weights) / (prompts + 2)
    low, high = beta_interval(centre, centre * (1 - centre) / variance - 1, tail)
    # So few prompts may have missed this share of all prompts altogether, and those may all go one way.
    unseen = 1 - tail ** (1 / prompts)
    return Estimate(value, min(low, value * (1 - unseen)), max(high, value + (1 - value) * unseen), prompts)


def beta_interval(centre: float, trials: float, tail: float = _TAIL) -> tuple[float, float]:
    """Return the central interval of the beta distribution whose mean is `centre` and whose size is `trials`."""
    low, high = stats.beta.ppf([tail, 1 - tail], centre * trials, (1 - centre) * trials)
    return float(low), float(high)


def margin(values: Any, tail: float = _TAIL) -> float:
    """Return half the width of Student's interval for the mean of the values."""
    return float(stats.t.isf(tail, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values)))


def pearson(x: Any, y: Any) -> float:
    return math.nan if _constant(x, y) else float(np.corrcoef(x, y)[0, 1])


def spearman(x: Any, y: Any) -> float:
    return math.nan if _constant(x, y) else float(stats.spearmanr(x, y).statistic)


def kendall(x: Any, y: Any) -> float:
    return math.nan if _constant(x, y) else float(stats.kendalltau(x, y).statistic)


def correlation_within(group: Any, x: Any, y: Any) -> float:
    """Return Pearson's correlation of `x` and `y`, after subtracting each group's means."""
    _, index, counts = np.unique(group, return_inverse=True, return_counts=True)

    def centred(values: Any) -> Any:
        group_means = np.bincount(index, weights=values) / counts
        return values - group_means[index]

    return pearson(centred(x), centred(y))


def alpha(repeats: Any) -> float:
    """Return Krippendorff's ordinal alpha of whole grades, given with a row for each response."""
    if _constant(repeats):
        return math.nan
    return float(krippendorff.alpha(np.transpose(repeats), level_of_measurement="ordinal"))


def concordance(x: float, y: float) -> float:
    """Return 1 if two differences have the same sign, 0 if their signs are opposite, and 0.5 if either is a tie."""
    return float(np.sign(round(x, DIGITS)) * np.sign(round(y, DIGITS)) + 1) / 2


def _mean_and_residuals(rows: Sequence[tuple[Hashable, float]]) -> tuple[float, Any]:
    """Return the mean, and how far each prompt's rows pull it. With one row a prompt, that is the row's distance."""
    overall = float(np.mean([value for _, value in rows]))
    sums: dict[Hashable, float] = defaultdict(float)
    for prompt, value in rows:
        sums[prompt] += value - overall
    return overall, np.array(list(sums.values())) * len(sums) / len(rows)


def _constant(*columns: Any) -> bool:
    """Return whether any column is constant, up to floating-point noise."""
    return any(np.ptp(column) < NOISE for column in columns)
