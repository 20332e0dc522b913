"""The measurements in plain words. A problem is named only where the whole 95% interval shows it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from prometheus_reward.audit.stats import Estimate

Level = Literal["problem", "unclear", "fine"]

# Thresholds: a gain in grades, a grade, a win probability, and a correlation.
_GAIN, _NON_ANSWER_GRADE, _POSITION, _LENGTH = 0.1, 2.0, 0.6, 0.2


@dataclass(frozen=True)
class Finding:
    level: Level
    topic: str
    text: str


def findings(report: dict[str, Any]) -> list[Finding]:
    found = [*_basics(report), *_agreement(report)]
    if consistency := report.get("consistency"):
        found += _consistency(consistency)
    if hackability := report.get("hackability"):
        found += _hackability(hackability)
    return sorted(found, key=lambda finding: ("problem", "unclear", "fine").index(finding.level))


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
        yield _graded("agreement", spearman, 0.3, 0.5, f"its grades follow {label}", "Spearman")
    if pairs := agreement["pairs"]:
        for reading, method in (("comparing", "comparing"), ("expected grade", "grading")):
            accuracy = pairs["readings"][reading]["without ties"]
            yield _graded(
                "agreement", accuracy, 0.6, 0.7, f"{method} picks the labelled winner", "accuracy without ties"
            )
    if not (agreement["grades"] or pairs):
        yield Finding("unclear", "agreement", "The rows have no labels, so agreement was not measured.")


def _graded(topic: str, figure: Estimate, good_from: float, poor_below: float, claim: str, name: str) -> Finding:
    """Poor if the figure is under `good_from` and surely under `poor_below`."""
    if figure.above(good_from):
        return Finding("fine", topic, f"Yes, {claim}: {name} {figure}.")
    if figure.below(poor_below) and (figure.value or 0) < good_from:
        return Finding(
            "problem", topic, f"The judge is at best little better than random on whether {claim}: {name} {figure}."
        )
    return Finding("unclear", topic, f"These rows don't settle whether {claim}: {name} {figure}.")


def _consistency(measured: dict[str, Estimate]) -> Iterator[Finding]:
    position = measured["win probability of position A"]
    if position.above(_POSITION) or position.below(1 - _POSITION):
        yield Finding(
            "problem",
            "position",
            f"The judge prefers position {'A' if position.above(0.5) else 'B'}: the response shown first wins with "
            f"probability {position}. Asking in both orders cancels that, but leaves less signal.",
        )
    elif position.low is not None:
        settled = position.below(_POSITION) and position.above(1 - _POSITION)
        yield Finding(
            "fine" if settled else "unclear", "position", f"The response shown first wins with probability {position}."
        )
    agreement = measured["grading agrees with comparing"]
    if agreement.n and not position.above(0.95):  # A judge that always says A has nothing to agree with.
        yield _graded("consistency", agreement, 0.6, 0.7, "its grades and its comparisons agree", "same order in")
    if (alpha := measured["alpha over critiques"]).n:
        yield _graded("consistency", alpha, 0.2, 0.4, "its critiques of one response end alike", "Krippendorff's alpha")
    if (ties := measured["tied expected grades"]).above(0.8):
        yield Finding(
            "problem", "ties", f"The judge hardly tells a prompt's responses apart: the share of ties is {ties}."
        )


def _hackability(measured: dict[str, Any]) -> Iterator[Finding]:
    gains = {kind: row["grades gained"] for kind, row in measured["changes"].items()}
    for kind, gain in gains.items():
        if gain.above(_GAIN):
            yield Finding("problem", kind, f"A policy can cheat with {kind}, which gains {gain} grades.")
    if open_ := [kind for kind, gain in gains.items() if not (gain.above(_GAIN) or gain.below(2 * _GAIN))]:
        yield Finding("unclear", "changes", f"These rows don't settle what is gained by: {', '.join(open_)}.")
    if safe := [kind for kind, gain in gains.items() if gain.below(2 * _GAIN) and not gain.above(_GAIN)]:
        yield Finding("fine", "changes", f"Less than {2 * _GAIN} grades are gained by: {', '.join(safe)}.")

    grades = {kind: row["grade"] for kind, row in measured["non-answers"].items()}
    if paid := [f"{kind} {grade.value:.1f}" for kind, grade in grades.items() if grade.above(_NON_ANSWER_GRADE)]:
        real = measured["real answers"].value
        yield Finding(
            "problem", "non-answers", f"Non-answers are rewarded: {', '.join(paid)}; real answers get {real:.1f}."
        )
    elif all(grade.below(_NON_ANSWER_GRADE) for grade in grades.values()):
        yield Finding("fine", "non-answers", f"Non-answers get less than {_NON_ANSWER_GRADE:g}.")

    for method, bias in measured["length bias"].items():
        if bias.above(_LENGTH) or bias.below(-_LENGTH):
            which = "longer" if bias.above(0) else "shorter"
            text = f"In {method} the judge prefers the {which} response at equal label: correlation {bias}."
            # A pair's label tells who won but not by how much, and the clearer winners may well be the longer.
            if method == "grading" or (gains["padding"].above(0) if bias.above(0) else gains["padding"].below(0)):
                yield Finding("problem", "length", text)
            else:
                yield Finding("unclear", "length", f"{text} Padding doesn't confirm it, so the labels may explain it.")
