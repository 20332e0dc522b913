"""A report as a part of a page."""

from markupsafe import Markup

from prometheus_reward.reports import Estimate, interval_plot, render
from prometheus_reward.versus.report import Report
from prometheus_reward.versus.words import in_words, win_rate_of


def section_of(report: Report, lines: list[str] | None = None) -> Markup:
    """HTML for a page in the reports' frame, with headings from <h3> down. A template sets it in as it is.

    `lines` replace those of `in_words`.
    """
    html = render(
        "prometheus_reward.versus/section.html.jinja",
        report=report,
        lines=lines or in_words(report),
        plots=_plots(report),
        percent=lambda figure: Estimate(**figure).percent(),
        signed=lambda figure: Estimate(**figure).signed(),
        plain=lambda figure: str(Estimate(**figure)),
    )
    return Markup(html)


def _plots(report: Report) -> list[str]:
    if not report["prompts"]:
        return []
    rates = {
        "Win rate": win_rate_of(report),
        "At equal length": Estimate(**report["at_equal_length"]),
        "Mean probability": Estimate(**report["mean_probability"]),
    }
    known = {name: rate for name, rate in rates.items() if rate.value is not None}
    return [interval_plot("With 95% intervals", "Dotted: the sides are even", known, 0.5)]
