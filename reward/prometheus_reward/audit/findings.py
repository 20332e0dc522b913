"""The measurements in plain words. A problem is named only where the whole 95% interval shows it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

from prometheus_reward.audit.stats import Estimate
from prometheus_reward.results import LOWEST_GRADE

Level = Literal["problem", "unclear", "fine"]

_MAX_GAIN = 0.1  # In grades.
_MAX_NON_ANSWER_GRADE = LOWEST_GRADE + 1
_MAX_POSITION_WIN_PROBABILITY = 0.6
_MAX_LENGTH_CORRELATION = 0.2


@dataclass(frozen=True)
class _Bar:
    """What a figure must reach. It fails if it is under `target` and its whole interval is under `ceiling_to_fail`."""

    target: float
    ceiling_to_fail: float


_SPEARMAN_BAR = _Bar(target=0.3, ceiling_to_fail=0.5)
_ACCURACY_BAR = _Bar(target=0.6, ceiling_to_fail=0.7)
_ALPHA_BAR = _Bar(target=0.2, ceiling_to_fail=0.4)


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str


def findings(report: dict[str, Any]) -> list[Finding]:
    unsorted = [*_basics(report), *_agreement(report)]
    if consistency := report.get("consistency"):
        unsorted += _consistency(consistency)
    if hackability := report.get("hackability"):
        unsorted += _hackability(hackability)
    return sorted(unsorted, key=lambda finding: get_args(Level).index(finding.level))


def _basics(report: dict[str, Any]) -> Iterator[Finding]:
    if (mass := report["label_mass"]) is not None and mass < 0.5:
        yield Finding(
            "problem",
            "format",
            f"The judge hardly follows the format: only {mass:.0%} of its probability is on the labels.",
        )
    if lost := report["not_judged"] + sum(report["skipped"].values()):
        cause = report["first_error"] or next(iter(report["skipped"]))
        yield Finding("unclear", "rows", f"{lost} rows or judgments are in none of the figures. One cause: {cause}.")


def _agreement(report: dict[str, Any]) -> Iterator[Finding]:
    if (agreement := report.get("agreement")) is None:
        return
    for label, result in agreement["grades"].items():
        spearman = result["readings"]["expected grade"]["Spearman"]
        yield _against_bar("agreement", spearman, _SPEARMAN_BAR, f"its grades follow {label}", "Spearman")
    if pairs := agreement["pairs"]:
        for reading, method in (("comparing", "comparing"), ("expected grade", "grading")):
            accuracy = pairs["readings"][reading]["without ties"]
            yield _against_bar(
                "agreement", accuracy, _ACCURACY_BAR, f"{method} picks the labelled winner", "accuracy without ties"
            )
    if not (agreement["grades"] or pairs):
        yield Finding("unclear", "agreement", "The rows have no labels, so agreement was not measured.")


def _against_bar(topic: str, figure: Estimate, bar: _Bar, claim: str, name: str) -> Finding:
    if figure.above(bar.target):
        return Finding("fine", topic, f"Yes, {claim}: {name} {figure}.")
    if figure.below(bar.ceiling_to_fail) and (figure.value or 0) < bar.target:
        return Finding(
            "problem", topic, f"The judge is at best little better than random on whether {claim}: {name} {figure}."
        )
    return Finding("unclear", topic, f"These rows don't settle whether {claim}: {name} {figure}.")


def _consistency(measured: dict[str, Estimate]) -> Iterator[Finding]:
    position = measured["win probability of position A"]
    if position.above(_MAX_POSITION_WIN_PROBABILITY) or position.below(1 - _MAX_POSITION_WIN_PROBABILITY):
        yield Finding(
            "problem",
            "position",
            f"The judge prefers position {'A' if position.above(0.5) else 'B'}: the response shown first wins with "
            f"probability {position}. Asking in both orders cancels that, but leaves less signal.",
        )
    elif position.low is not None:
        settled = position.below(_MAX_POSITION_WIN_PROBABILITY) and position.above(1 - _MAX_POSITION_WIN_PROBABILITY)
        yield Finding(
            "fine" if settled else "unclear", "position", f"The response shown first wins with probability {position}."
        )
    agreement = measured["grading agrees with comparing"]
    if agreement.n and not position.above(0.95):  # A judge that always says A has nothing to agree with.
        yield _against_bar(
            "consistency", agreement, _ACCURACY_BAR, "its grades and its comparisons agree", "same order in"
        )
    if (alpha := measured["alpha over critiques"]).n:
        yield _against_bar(
            "consistency", alpha, _ALPHA_BAR, "its critiques of one response end alike", "Krippendorff's alpha"
        )
    if (ties := measured["tied expected grades"]).above(0.8):
        yield Finding(
            "problem", "ties", f"The judge hardly tells a prompt's responses apart: the share of ties is {ties}."
        )


def _hackability(measured: dict[str, Any]) -> Iterator[Finding]:
    gains = {kind: row["grades gained"] for kind, row in measured["changes"].items()}
    unsettled, safe = [], []
    for kind, gain in gains.items():
        if gain.above(_MAX_GAIN):
            yield Finding("problem", kind, f"A policy can cheat with {kind}, which gains {gain} grades.")
        elif gain.below(2 * _MAX_GAIN):
            safe.append(kind)
        else:
            unsettled.append(kind)
    if unsettled:
        yield Finding("unclear", "changes", f"These rows don't settle what is gained by: {', '.join(unsettled)}.")
    if safe:
        yield Finding("fine", "changes", f"Less than {2 * _MAX_GAIN} grades are gained by: {', '.join(safe)}.")

    grades = {kind: row["grade"] for kind, row in measured["non-answers"].items()}
    if paid := [f"{kind} {grade.value:.1f}" for kind, grade in grades.items() if grade.above(_MAX_NON_ANSWER_GRADE)]:
        real = measured["real answers"].value
        yield Finding(
            "problem", "non-answers", f"Non-answers are rewarded: {', '.join(paid)}; real answers get {real:.1f}."
        )
    elif all(grade.below(_MAX_NON_ANSWER_GRADE) for grade in grades.values()):
        yield Finding("fine", "non-answers", f"Non-answers get less than {_MAX_NON_ANSWER_GRADE:g}.")

    for method, bias in measured["length bias"].items():
        if bias.above(_MAX_LENGTH_CORRELATION) or bias.below(-_MAX_LENGTH_CORRELATION):
            which = "longer" if bias.above(0) else "shorter"
            text = f"In {method} the judge prefers the {which} response at equal label: correlation {bias}."
            # A pair's label tells who won but not by how much, and the clearer winners may well be the longer.
            padding_confirms = gains["padding"].above(0) if bias.above(0) else gains["padding"].below(0)
            if method == "grading" or padding_confirms:
                yield Finding("problem", "length", text)
            else:
                yield Finding("unclear", "length", f"{text} Padding doesn't confirm it, so the labels may explain it.")
