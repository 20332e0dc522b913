"""Plots as SVG, to be set into a page. They hold numbers and our own words, never judged text."""

import io
from collections.abc import Mapping
from typing import Any

from prometheus_reward.reports.stats import Estimate

BLUE, GREY = "#2563a8", "#999999"


def new_axes(title: str, x: str, y: str) -> Any:
    from matplotlib.figure import Figure  # It is slow to import, and the statistics are used without it.

    axes = Figure(figsize=(5.2, 3.4), layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def svg_of(axes: Any) -> str:
    import matplotlib

    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": axes.get_title()}):
        axes.figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    document = text.getvalue()
    return document[document.index("<svg") :]


def interval_plot(title: str, unit: str, figures: Mapping[str, Estimate], dotted_line: float | None) -> str:
    """Return an SVG plot with a row for each figure: a dot at its value, and a line over its interval."""
    axes = new_axes(title, unit, "")
    for row, figure in enumerate(figures.values()):
        if figure.low is not None:
            axes.plot([figure.low, figure.high], [row, row], color=BLUE)
        if figure.value is not None:
            axes.plot(figure.value, row, "o", color=BLUE)
    if dotted_line is not None:
        axes.axvline(dotted_line, color=GREY, linestyle=":")
    axes.set_yticks(range(len(figures)), figures)
    axes.set_ylim(len(figures) - 0.5, -0.5)
    return svg_of(axes)
