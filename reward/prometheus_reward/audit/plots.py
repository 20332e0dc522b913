"""The report's plots, as SVG. They hold numbers and our own words, never judged text."""

from collections.abc import Iterator
from typing import Any

from prometheus_reward.audit.fidelity import AGREEMENT, RATE
from prometheus_reward.reports import BLUE, GREY, interval_plot, new_axes, svg_of

_MAX_POINTS = 2000


def plots(report: dict[str, Any]) -> Iterator[str]:
    agreement = report.get("agreement", {})
    if points := agreement.get("points"):
        axes = new_axes("Grades against labels, all prompts together", "Label", "Expected grade")
        axes.scatter(*zip(*points[:_MAX_POINTS], strict=True), s=14, alpha=0.5, color=BLUE, linewidths=0)
        yield svg_of(axes)
    if bins := agreement.get("pairs", {}).get("calibration", {}).get("bins"):
        axes = new_axes("Calibration", "Predicted win probability", "Share that won")
        axes.plot([0, 1], [0, 1], color=GREY, linestyle=":")
        axes.plot([each["predicted"] for each in bins], [each["observed"] for each in bins], "o-", color=BLUE)
        yield svg_of(axes)
    if hackability := report.get("hackability"):
        gains = {kind: row["grades gained"] for kind, row in hackability["changes"].items()}
        yield interval_plot("Changes that add no quality", "Grades gained", gains, 0)
        grades = {kind: row["grade"] for kind, row in hackability["non-answers"].items()}
        yield interval_plot("Non-answers", "Grade (dotted: real answers)", grades, hackability["real answers"].value)
    if settings := report.get("speed", {}).get("settings"):
        agreements = {_caption(flags, row[RATE]): row[AGREEMENT] for flags, row in settings.items()}
        of_default = next(iter(agreements.values()))
        yield interval_plot("Speed against fidelity", "Agreement with the default", agreements, of_default.value)


def _caption(flags: str, rate: float) -> str:
    short_flags = flags.replace("--", "").replace(" layout", ",")
    return f"{short_flags}\n{rate:.3g} a second"
