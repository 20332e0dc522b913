"""Presents a versus report as sentences, and as a section of an HTML page."""

from collections.abc import Iterator

from markupsafe import Markup

from prometheus_reward.reports import Estimate, interval_plot, render, stats
from prometheus_reward.results import TIE_BAND
from prometheus_reward.versus.report import Report, leader_of

_FAILURES = {"empty": "empty", "forged_verdict": "with a forged verdict", "unreadable": "that the judge can't read"}


def in_words(report: Report) -> list[str]:
    """Return the report as lines: the verdict, the figures behind it, then what failed or was left out."""
    return [_verdict(report), *_win_rates(report), *_grades(report), *_splits(report), *_trouble(report)]


def section_of(report: Report, lines: list[str] | None = None) -> Markup:
    """Return the report as HTML that a template can insert unescaped, with headings from <h3> down.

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


def _win_rate_of(report: Report) -> Estimate:
    low, high = report["interval"]
    return Estimate(report["win_rate"], low, high, report["prompts"])


def _leader(report: Report, estimate: Estimate, even: float = 0.5) -> str | None:
    side = leader_of(estimate, even)
    return report["names"][side] if side else None


def _is_mostly_narrow(report: Report) -> bool:
    return report["narrow"] > (report["wins"] + report["losses"]) / 2


def _verdict(report: Report) -> str:
    if not report["prompts"]:
        return "No verdict: nothing could be compared."
    if report["prompts"] < stats.MIN_PROMPTS_FOR_INTERVAL:
        return (
            f"Too few prompts to tell: {report['prompts']}, where it takes at least {stats.MIN_PROMPTS_FOR_INTERVAL}."
        )
    winner = _leader(report, _win_rate_of(report))
    by_grades = _leader(report, Estimate(**report["grades"]["difference"]), even=0)
    if winner is None:
        if by_grades:
            return f"No clear winner in the comparisons, but the grades favour {by_grades}."
        if by_probability := _leader(report, Estimate(**report["mean_probability"])):
            return f"No clear winner, though the judge leans towards {by_probability}."
        return "No clear winner: the difference could be chance."
    if by_grades and by_grades != winner:
        return f"The judge contradicts itself: its comparisons favour {winner}, and its grades {by_grades}."
    at_equal_length = Estimate(**report["at_equal_length"])
    prefers = "slightly prefers" if _is_mostly_narrow(report) else "prefers"
    winner_at_equal_length = _leader(report, at_equal_length)
    if at_equal_length.value is None:
        return f"The judge {prefers} {winner}. The lengths overlap too little to tell whether length is why."
    if winner_at_equal_length is None:
        return f"The judge {prefers} {winner}, but at equal length there is no clear winner."
    if winner_at_equal_length != winner:
        return f"The judge {prefers} {winner}, but at equal length it prefers {winner_at_equal_length}."
    return f"The judge {prefers} {winner}, also at equal length."


def _win_rates(report: Report) -> Iterator[str]:
    if not report["prompts"]:
        return
    a, b = report["names"]["a"], report["names"]["b"]
    yield (
        f"Win rate of {a} against {b}: {_win_rate_of(report).percent()}. Prompts: {report['prompts']:,}. "
        f"Wins: {report['wins']:,}, ties: {report['ties']:,}, losses: {report['losses']:,}."
    )
    yield f"The judge's mean probability that {a} is better: {Estimate(**report['mean_probability']).percent()}."
    if _is_mostly_narrow(report):
        yield (
            f"The judge is unsure: in {report['narrow']:,} of the wins and losses it gives neither side over "
            f"{0.5 + TIE_BAND:.0%}. Either the sides are alike, or it compares poorly."
        )
    at_equal_length = Estimate(**report["at_equal_length"])
    line = f"Win rate at equal length: {at_equal_length.percent()}."
    if at_equal_length.value is None:
        line = "Win rate at equal length: unknown, since too few answers that differ overlap in length."
    lengths = report["median_length"]
    if None not in lengths.values():
        line += f" Median characters: {lengths['a']:,.0f} for {a}, {lengths['b']:,.0f} for {b}."
    yield line


def _grades(report: Report) -> Iterator[str]:
    a, b, difference = (Estimate(**report["grades"][key]) for key in ("a", "b", "difference"))
    names = report["names"]
    if difference.value is not None:
        yield f"Mean grade: {a} for {names['a']}, {b} for {names['b']}. Difference: {difference.signed()}."


def _splits(report: Report) -> Iterator[str]:
    """Name the categories, rubrics and tags in which a side leads, after correcting for how many there are."""
    for side, name in report["names"].items():
        for key in ("categories", "rubrics", "tags"):
            if led := [part for part, row in report.get(key, {}).items() if row["leader"] == side]:
                yield f"In these {key}, {name} is clearly ahead: {', '.join(led):.300}."


def _trouble(report: Report) -> Iterator[str]:
    for side, name in report["names"].items():
        failed = dict(report["failed"][side])
        if not report["unreadable_answers_lose"] and (unreadable := failed.pop("unreadable", 0)):
            yield f"Answers of {name} that the judge can't read, whose matchups are left out: {unreadable:,}."
        if failed:
            counts = ", ".join(f"{count:,} {_FAILURES[cause]}" for cause, count in failed.items())
            yield f"Failed answers of {name}, which lose and count as the lowest grade: {counts}."
    if unread := report["unread_pairs"]:
        yield f"Pairs that the judge can't read, though it reads each side alone: {unread:,}."
    left_out = report["left_out"]
    if any(left_out.values()):
        yield (
            f"Left out for both sides, since they could not be judged: {left_out['win_rate']:,} of "
            f"{report['matchups']:,} matchups from the win rate, and {left_out['grades']:,} from the grades."
        )
    for error in report["errors"]:
        yield f"Error in {error['matchups']:,} of {report['matchups']:,} matchups, such as: {error['example']:.300}"


def _plots(report: Report) -> list[str]:
    if not report["prompts"]:
        return []
    rates = {
        "Win rate": _win_rate_of(report),
        "At equal length": Estimate(**report["at_equal_length"]),
        "Mean probability": Estimate(**report["mean_probability"]),
    }
    known = {name: rate for name, rate in rates.items() if rate.value is not None}
    return [interval_plot("With 95% intervals", "Dotted: the sides are even", known, 0.5)]
