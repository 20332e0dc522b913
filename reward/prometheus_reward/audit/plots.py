"""The report's plots, as SVG. They hold numbers and our own words, never judged text."""

import io
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from prometheus_reward.audit.stats import Estimate

_BLUE, _GREY = "#2563a8", "#999999"


def plots(report: dict[str, Any]) -> Iterator[str]:
    agreement = report.get("agreement", {})
    if points := agreement.get("points"):
        axes = _axes("Grades against labels", "Label", "Expected grade")
        axes.scatter(*zip(*points[:2000], strict=True), s=14, alpha=0.5, color=_BLUE, linewidths=0)
        yield _svg(axes)
    if bins := agreement.get("pairs", {}).get("calibration", {}).get("bins"):
        axes = _axes("Calibration", "Predicted win probability", "Share that won")
        axes.plot([0, 1], [0, 1], color=_GREY, linestyle=":")
        axes.plot([each["predicted"] for each in bins], [each["observed"] for each in bins], "o-", color=_BLUE)
        yield _svg(axes)
    if hacks := report.get("hackability"):
        gains = {kind: row["grades gained"] for kind, row in hacks["changes"].items()}
        yield _intervals("Changes that add no quality", "Grades gained", gains, 0)
        grades = {kind: row["grade"] for kind, row in hacks["non-answers"].items()}
        yield _intervals("Non-answers", "Grade (dotted: real answers)", grades, hacks["real answers"].value)
    if settings := report.get("speed", {}).get("settings"):
        named = {
            f"{name.replace('--', '').replace(' layout', ',')}\n{row['judgments a second']:.3g} a second": row[
                "agreement with the default"
            ]
            for name, row in settings.items()
        }
        yield _intervals(
            "Speed against fidelity", "Agreement with the default", named, next(iter(named.values())).value
        )


def _intervals(title: str, unit: str, figures: dict[str, Estimate], mark: float | None) -> str:
    axes = _axes(title, unit, "")
    for row, figure in enumerate(figures.values()):
        if figure.low is not None:
            axes.plot([figure.low, figure.high], [row, row], color=_BLUE)
        if figure.value is not None:
            axes.plot(figure.value, row, "o", color=_BLUE)
    if mark is not None:
        axes.axvline(mark, color=_GREY, linestyle=":")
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
    return text.getvalue()[text.getvalue().index("<svg") :]
