"""The report's curves. However long the run, they have a bounded number of points."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prometheus_reward.reports import BLUE, GREY, Estimate, grouped, new_axes, svg_of
from prometheus_train.watch.best import best_kept
from prometheus_train.watch.changes import mean_of
from prometheus_train.watch.evaluation import JUDGE, SECOND_JUDGE, Evaluation

Log = Sequence[Mapping[str, Any]]
"""A trainer's `log_history`."""

_MOST_POINTS = 200
_MOST_POINTS_WITH_DOTS = 40
# The titles of the logged figures, in the order in which they are shown.
_TRAINING_TITLES = {
    r"reward": "Reward",
    r"kl": "KL from the reference",
    r"completions/mean_length": "Tokens in a completion",
    r"judge/with_appeals": "Share with an appeal",
    r"rewards/margins": "DPO's margin between chosen and rejected",
    r"rewards/accuracies": "Share of pairs in the right order",
    r"rewards/(?!judge/)(.+)/mean": r"Reward function \1",
    r"judge/rubrics/(.+)": r"Rubric \1",
    r"judge/tags/(.+)": r"Tag \1",
}
_HABIT_TITLES = {
    "length": "Words in an answer",
    "repetition": "Share of an answer that repeats itself",
    "appeals": "Share with an appeal",
}


@dataclass(frozen=True)
class Curve:
    title: str
    """The title may hold a user's text, so it goes into the page and not into the plot."""
    points: dict[float, Estimate]
    marked: int | None = None
    """A step to draw a dotted line at."""

    def svg(self, unit: str) -> str:
        axes = new_axes("", unit.capitalize(), "")
        axes.figure.set_figheight(2.6)
        steps, values = list(self.points), [point.value for point in self.points.values()]
        axes.plot(steps, values, "o-" if len(steps) <= _MOST_POINTS_WITH_DOTS else "-", color=BLUE)
        low, high = np.array([(point.low, point.high) for point in self.points.values()], dtype=float).T
        if not np.isnan(low).all():
            axes.fill_between(steps, low, high, color=BLUE, alpha=0.15, linewidth=0)
        if self.marked is not None:
            axes.axvline(self.marked, color=GREY, linestyle=":")
        axes.xaxis.get_major_locator().set_params(integer=True)
        return svg_of(axes)


def training_curves(log: Log) -> list[Curve]:
    by_key = grouped(
        (key, (entry["step"], value))
        for entry in log
        for key, value in entry.items()
        if isinstance(value, int | float) and math.isfinite(value)
    )
    curves = []
    for pattern, title in _TRAINING_TITLES.items():
        for key, points in by_key.items():
            is_measured = key not in ("kl", "judge/with_appeals") or any(value for _, value in points)
            if (match := re.fullmatch(pattern, key)) and is_measured:
                curves.append(Curve(match.expand(title), _averaged(points)))
    return [curve for curve in curves if len(curve.points) > 1]


def evaluation_curves(evaluations: Sequence[Evaluation]) -> list[Curve]:
    best = best_kept(evaluations)
    stride = math.ceil(len(evaluations) / _MOST_POINTS) or 1
    by_title: dict[str, dict[float, Estimate]] = defaultdict(dict)
    for evaluation in [*evaluations[:-1:stride], *evaluations[-1:]]:
        for title, figure in _figures(evaluation):
            if figure.value is not None:
                by_title[title][evaluation.step] = figure
    titles = [title for title, _ in _figures(evaluations[-1])] if evaluations else []
    return [
        Curve(title, by_title[title], best.step if best else None)
        for title in dict.fromkeys([*titles, *by_title])
        if len(by_title[title]) > 1
    ]


def _averaged(points: list[tuple[int, float]]) -> dict[float, Estimate]:
    """Average neighbouring points, so that at most `_MOST_POINTS` remain."""
    stretches = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    return {float(each[:, 0].mean()): Estimate(float(each[:, 1].mean()), None, None, len(each)) for each in stretches}


def _figures(evaluation: Evaluation) -> Iterator[tuple[str, Estimate]]:
    yield "The judge's grade", mean_of(evaluation.scores(JUDGE))
    yield "The second judge's grade", mean_of(evaluation.scores(SECOND_JUDGE))
    for name, title in _HABIT_TITLES.items():
        yield title, mean_of(evaluation.habit(name), at_least=0)
    for name, grading in evaluation.gradings.items():
        if name not in (JUDGE, SECOND_JUDGE):
            yield f"The {name}", mean_of(evaluation.scores(name))
        for part, mean in grading.parts.items():
            yield f"The {name}, {part}", Estimate(mean, None, None, len(grading.scores))
