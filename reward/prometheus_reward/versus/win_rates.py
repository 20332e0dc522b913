"""A's win rate, and the one that it would have if its answers were as long as B's."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from prometheus_reward.reports import Estimate, stats

_ABOUT_EQUAL = math.log(1.1)
_MIN_PROMPTS_EACH_WAY = 3
_MIN_SHARE_EACH_WAY = 0.05
_MAX_STEPS = 100
_LONGEST_STEP = 2  # In log-odds. Newton's method overshoots where one side nearly always wins.


class Point(NamedTuple):
    """A's result in one matchup."""

    points: float
    log_ratio: float | None
    """The log of A's length over B's. None if length played no part, as in a loss by rule, which isn't adjusted."""


def win_rate(prompts: Sequence[Sequence[Point]], among: int = 1) -> Estimate:
    """Return A's win rate, given the points of each prompt's matchups."""
    return stats.rate([fmean(point.points for point in own) for own in prompts], among)


def win_rate_at_equal_length(prompts: Sequence[Sequence[Point]]) -> Estimate:
    """Return the win rate at equal length, by a logistic regression of A's points on the log of the length ratio.

    It has no value where the sides' lengths overlap too little to tell.
    """
    rows = [(i, 1 / len(own), *point) for i, own in enumerate(prompts) for point in own if point.log_ratio is not None]
    if len({row[0] for row in rows}) < stats.MIN_PROMPTS_FOR_INTERVAL:
        return Estimate(None, None, None, len(prompts))
    prompt, weight, points, log_ratio = map(np.array, zip(*rows, strict=True))
    if not _lengths_overlap(weight, log_ratio):
        return Estimate(None, None, None, len(prompts))
    near = _near_equal_length(weight, log_ratio)
    fitted, low, high = _fit_at_zero(prompt[near], weight[near], points[near], log_ratio[near])

    # The margin adds the fit's uncertainty, scaled by the share of rows that it predicts, to that between prompts.
    values = [fmean([point.points if point.log_ratio is None else fitted for point in own]) for own in prompts]
    value, share = float(np.mean(values)), weight.sum() / len(prompts)
    margin = stats.margin(values)
    below, above = math.hypot(share * (fitted - low), margin), math.hypot(share * (high - fitted), margin)
    return Estimate(value, max(0.0, value - below), min(1.0, value + above), len(prompts))


def _lengths_overlap(weight: Any, log_ratio: Any) -> bool:
    """Return whether each side is often enough about as long as the other, or longer. If not, a fit is a guess."""
    needed = max(_MIN_PROMPTS_EACH_WAY, _MIN_SHARE_EACH_WAY * weight.sum())
    return min(weight[log_ratio >= -_ABOUT_EQUAL].sum(), weight[log_ratio <= _ABOUT_EQUAL].sum()) >= needed


def _near_equal_length(weight: Any, log_ratio: Any) -> Any:
    """Return a mask of the rows to fit, nearest in length first: all rows up to 64 prompts, a tenth at 64,000.

    Length needn't act as the regression assumes. On all rows, that error would stay while the interval shrinks.
    """
    share = min(1, 4 / weight.sum() ** (1 / 3))
    distance = np.abs(log_ratio)
    return distance <= np.quantile(distance, share, weights=weight, method="inverted_cdf")


def _fit_at_zero(prompt: Any, weight: Any, points: Any, log_ratio: Any) -> tuple[float, float, float]:
    """Return the rate at equal length and its interval. Firth's penalty keeps it finite if one side always wins."""
    design = np.ones((len(points), 1))
    if np.ptp(log_ratio) > stats.NOISE:
        design = np.column_stack([design, log_ratio])
    coefficients = np.zeros(design.shape[1])
    for _ in range(_MAX_STEPS):
        rate = expit(design @ coefficients)
        information = weight * rate * (1 - rate)
        influence = design @ np.linalg.pinv(design.T * information @ design)
        leverage = information * (influence * design).sum(axis=1)
        step = influence.T @ (weight * (points - rate) + leverage * (0.5 - rate))
        coefficients += step / max(1, np.abs(design @ step).max() / _LONGEST_STEP)
        if np.abs(step).max() < stats.NOISE:
            break

    # The sandwich variance over prompts. Firth's penalty is half a win and half a loss for each unit of leverage.
    pull = influence[:, 0]
    of_prompts = np.bincount(prompt, pull * weight * (points - rate))
    of_penalty = pull**2 * leverage * (rate**2 + (1 - rate) ** 2) / 2
    value = float(expit(coefficients[0]))
    # The interval is that of a rate over as many trials as would give this variance.
    trials = 1 / (value * (1 - value) * (np.sum(of_prompts**2) + np.sum(of_penalty)))
    return value, *stats.beta_interval(value, trials)
