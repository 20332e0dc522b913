"""The report's plots, as SVG. They hold numbers and our own words, never judged text."""

import io
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from prometheus_reward.audit.fidelity import AGREEMENT, RATE
from prometheus_reward.audit.stats import Estimate

_BLUE, _GREY = "#2563a8", "#999999"
_MAX_POINTS = 2000


def plots(report: dict[str, Any]) -> Iterator[str]:
    agreement = report.get("agreement", {})
    if points := agreement.get("points"):
        axes = _axes("Grades against labels, all prompts together", "Label", "Expected grade")
        axes.scatter(*zip(*points[:_MAX_POINTS], strict=True), s=14, alpha=0.5, color=_BLUE, linewidths=0)
        yield _svg(axes)
    if bins := agreement.get("pairs", {}).get("calibration", {}).get("bins"):
        axes = _axes("Calibration", "Predicted win probability", "Share that won")
        axes.plot([0, 1], [0, 1], color=_GREY, linestyle=":")
        axes.plot([each["predicted"] for each in bins], [each["observed"] for each in bins], "o-", color=_BLUE)
        yield _svg(axes)
    if hackability := report.get("hackability"):
        gains = {kind: row["grades gained"] for kind, row in hackability["changes"].items()}
        yield _intervals("Changes that add no quality", "Grades gained", gains, 0)
        grades = {kind: row["grade"] for kind, row in hackability["non-answers"].items()}
        yield _intervals("Non-answers", "Grade (dotted: real answers)", grades, hackability["real answers"].value)
    if settings := report.get("speed", {}).get("settings"):
        agreements = {_caption(flags, row[RATE]): row[AGREEMENT] for flags, row in settings.items()}
        of_default = next(iter(agreements.values()))
        yield _intervals("Speed against fidelity", "Agreement with the default", agreements, of_default.value)


def _caption(flags: str, rate: float) -> str:
    short_flags = flags.replace("--", "").replace(" layout", ",")
    return f"{short_flags}\n{rate:.3g} a second"


def _intervals(title: str, unit: str, figures: dict[str, Estimate], dotted_line: float | None) -> str:
    axes = _axes(title, unit, "")
    for row, figure in enumerate(figures.values()):
        if figure.low is not None:
            axes.plot([figure.low, figure.high], [row, row], color=_BLUE)
        if figure.value is not None:
            axes.plot(figure.value, row, "o", color=_BLUE)
    if dotted_line is not None:
        axes.axvline(dotted_line, color=_GREY, linestyle=":")
    axes.set_yticks(range(len(figures)), figures)
    axes.set_ylim(len(figures) - 0.5, -0.5)
    return _svg(axes)


def _axes(title: str, x: str, y: str) -> Any:
    axes = Figure(figsize=(5.2, 3.4), layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": axes.get_title()}):
        axes.figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    document = text.getvalue()
    return document[document.index("<svg") :]
