"""Computes the versus report as plain data. Each prompt weighs the same, however many matchups it has."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from statistics import fmean, median
from typing import Any, Literal

from prometheus_reward.errors import Failure
from prometheus_reward.reports import grouped, stats, with_roles
from prometheus_reward.results import HIGHEST_GRADE, LOWEST_GRADE, Grade
from prometheus_reward.rows import Checklist, Conversation, MaybeAnswer, WeightedRubrics, rubrics_in
from prometheus_reward.versus.matchups import JudgedMatchup
from prometheus_reward.versus.win_rates import Point, win_rate, win_rate_at_equal_length

Report = dict[str, Any]
ByName = dict[str, tuple[float, float]]
"""A's value and B's value for each rubric or tag."""

FORMAT_VERSION = 1
NO_CATEGORY = "(none)"
_SHOWN = 5


def report_of(outcomes: Sequence[JudgedMatchup], names: tuple[str, str] = ("A", "B")) -> Report:
    """Return the figures, all from A's side. An estimate has `value`, `low`, `high` and `n`, the number of prompts.

    `win_rate` is the share of wins, with a tie as half a win. It is None only if nothing could be compared.
    """
    prompts = _by_prompt(outcomes, _point)
    rate = win_rate(prompts)
    points = Counter(outcome.points for outcome in outcomes)
    chances = [fmean(own) for own in _by_prompt(outcomes, lambda outcome: outcome.chance)]
    return {
        "version": FORMAT_VERSION,
        "names": {"a": names[0], "b": names[1]},
        "win_rate": rate.value,
        "interval": [rate.low, rate.high],
        "prompts": rate.n,
        "matchups": len(outcomes),
        "wins": points[1],
        "ties": points[0.5],
        "losses": points[0],
        "narrow": sum(outcome.is_narrow for outcome in outcomes),
        "mean_probability": _mean(chances, (0, 1)),
        "at_equal_length": asdict(win_rate_at_equal_length(prompts)),
        "median_length": {
            "a": _median_length(outcome.matchup.a for outcome in outcomes),
            "b": _median_length(outcome.matchup.b for outcome in outcomes),
        },
        "grades": _grades(outcomes),
        "categories": _categories(outcomes),
        "rubrics": _parts(_by_prompt(outcomes, _rubric_scores), LOWEST_GRADE, HIGHEST_GRADE),
        "tags": _parts(_by_prompt(outcomes, _tag_rewards), -math.inf, 1),
        "unreadable_answers_lose": any(outcome.in_training for outcome in outcomes),
        "left_out": {"win_rate": points[None], "grades": sum(outcome.scores is None for outcome in outcomes)},
        "failed": {
            "a": _failed([(outcome.grade_a, outcome.verdict.failures[0]) for outcome in outcomes]),
            "b": _failed([(outcome.grade_b, outcome.verdict.failures[1]) for outcome in outcomes]),
        },
        "unread_pairs": sum(each.verdict.blame == "completion" and not any(each.verdict.failures) for each in outcomes),
        "errors": _errors(outcomes),
        "clearest_wins": _clearest(outcomes, "A"),
        "clearest_losses": _clearest(outcomes, "B"),
    }


def row_of(outcome: JudgedMatchup) -> dict[str, Any]:
    """Return a row of matchups.jsonl. Its completions are the answers that were judged, without reasoning."""
    row = {"prompt": outcome.matchup.prompt, "category": outcome.matchup.category}
    for side, answer, grade in (("a", outcome.matchup.a, outcome.grade_a), ("b", outcome.matchup.b, outcome.grade_b)):
        row[f"completion_{side}"] = None if isinstance(answer, Failure) else answer.as_completion()
        row |= {f"score_{side}": grade.score, f"rule_{side}": grade.rule, f"appeals_{side}": grade.appeals}
    winner = {1.0: "A", 0.5: "tie", 0.0: "B", None: None}[outcome.points]
    return row | {"p_a": outcome.chance, "winner": winner, "error": outcome.error}


def leader_of(estimate: stats.Estimate, even: float) -> str | None:
    """Return "a" or "b" if the whole interval favours that side, and otherwise None."""
    if estimate.above(even + stats.NOISE):
        return "a"
    return "b" if estimate.below(even - stats.NOISE) else None


def _by_prompt[T](outcomes: Iterable[JudgedMatchup], value_of: Callable[[JudgedMatchup], T | None]) -> list[list[T]]:
    """Return a list of values for each prompt, leaving out failed tasks and values that are None."""
    values = grouped(
        (task.prompt.stripped(), value_of(outcome))
        for outcome in outcomes
        if not isinstance(task := outcome.matchup.task, Failure)
    )
    return list(values.values())


def _point(outcome: JudgedMatchup) -> Point | None:
    """Return A's points and length ratio. Equal answers and failures get no ratio, or it would excuse an empty one."""
    a, b = outcome.matchup.a, outcome.matchup.b
    if outcome.points is None:
        return None
    if isinstance(a, Failure) or isinstance(b, Failure) or a == b or outcome.verdict.rule or outcome.verdict.error:
        return Point(outcome.points, None)
    return Point(outcome.points, math.log(len(a.text)) - math.log(len(b.text)))


def _mean(of_prompts: Sequence[float], bounds: tuple[float, float], among: int = 1) -> Report:
    return asdict(stats.mean_of_prompts(of_prompts, bounds, among))


def _both_sides(
    prompts: Sequence[Sequence[tuple[float, float]]], lowest: float, highest: float, among: int = 1
) -> Report:
    """Return each side's mean and their difference, given the (A, B) values of each prompt's matchups."""
    of_a = [fmean(a for a, _ in own) for own in prompts]
    of_b = [fmean(b for _, b in own) for own in prompts]
    differences = [a - b for a, b in zip(of_a, of_b, strict=True)]
    return {
        "a": _mean(of_a, (lowest, highest)),
        "b": _mean(of_b, (lowest, highest)),
        "difference": _mean(differences, (lowest - highest, highest - lowest), among),
    }


def _grades(outcomes: Sequence[JudgedMatchup]) -> Report:
    return _both_sides(_by_prompt(outcomes, lambda outcome: outcome.scores), LOWEST_GRADE, HIGHEST_GRADE)


def _categories(outcomes: Sequence[JudgedMatchup]) -> Report:
    if all(outcome.matchup.category is None for outcome in outcomes):
        return {}
    groups = grouped((outcome.matchup.category or NO_CATEGORY, outcome) for outcome in outcomes)
    return {
        name: {
            "win_rate": asdict(win_rate(_by_prompt(own, _point))),
            "grades": _grades(own),
            "leader": leader_of(win_rate(_by_prompt(own, _point), among=len(groups)), 0.5),
        }
        for name, own in sorted(groups.items())
    }


def _rubric_scores(outcome: JudgedMatchup) -> ByName | None:
    """Return both sides' grades under each weighted rubric. A failed answer gets the lowest under all of them."""
    task, a, b = outcome.matchup.task, outcome.grade_a.rubrics, outcome.grade_b.rubrics
    if outcome.scores is None or isinstance(task, Failure) or not isinstance(task.rubric, WeightedRubrics):
        return None
    return {name: (a.get(name, LOWEST_GRADE), b.get(name, LOWEST_GRADE)) for name in task.rubric.names}


def _tag_rewards(outcome: JudgedMatchup) -> ByName | None:
    task, a, b = outcome.matchup.task, outcome.grade_a.tags, outcome.grade_b.tags
    if outcome.scores is None or isinstance(task, Failure):
        return None
    checklists = [rubric for rubric in rubrics_in(task.rubric) if isinstance(rubric, Checklist)]
    criteria = [criterion for checklist in checklists for criterion in checklist.criteria if criterion.points]
    return {tag: (a.get(tag, 0), b.get(tag, 0)) for criterion in criteria for tag in criterion.tags}


def _parts(prompts: Sequence[Sequence[ByName]], lowest: float, highest: float) -> Report:
    """Return both sides' means and the leader for each rubric or tag, over the prompts that have it."""
    of_prompts = [grouped(part for parts in matchups for part in parts.items()) for matchups in prompts]
    by_name = grouped(part for parts in of_prompts for part in parts.items())
    rows = {}
    for name, own in sorted(by_name.items()):
        among_all = _both_sides(own, lowest, highest, among=len(by_name))["difference"]
        rows[name] = _both_sides(own, lowest, highest) | {"leader": leader_of(stats.Estimate(**among_all), 0)}
    return rows


def _median_length(answers: Iterable[MaybeAnswer]) -> float | None:
    """Return the answers' median length in characters."""
    lengths = [len(answer.text) for answer in answers if isinstance(answer, Conversation)]
    return median(lengths) if lengths else None


def _failed(results: Sequence[tuple[Grade, str | None]]) -> dict[str, int]:
    """Count how often a side broke each rule or couldn't be read, given its grades and its failures in comparisons."""
    causes: Counter[str] = Counter()
    for grade, failure in results:
        if grade.rule:
            causes[grade.rule] += 1
        elif grade.blame == "completion" or failure:
            causes["unreadable"] += 1
    return dict(sorted(causes.items()))


def _errors(outcomes: Sequence[JudgedMatchup]) -> list[Report]:
    """Count the errors by cause, which is the part of a message before its colon."""
    messages = grouped((outcome.error.partition(":")[0], outcome.error) for outcome in outcomes if outcome.error)
    return [{"matchups": len(own), "example": own[0]} for own in sorted(messages.values(), key=len, reverse=True)]


def _clearest(outcomes: Sequence[JudgedMatchup], winner: Literal["A", "B"]) -> list[dict[str, Any]]:
    """Return a side's clearest wins, at most one a prompt. Wins by the other's failure show least, so come last."""
    winning_points = 1 if winner == "A" else 0
    won = [outcome for outcome in outcomes if outcome.points == winning_points]
    examples: dict[Conversation, dict[str, Any]] = {}
    for outcome in sorted(won, key=_clarity, reverse=True):
        task = outcome.matchup.task
        if not isinstance(task, Failure):
            examples.setdefault(task.prompt, _example(task.prompt, outcome))
        if len(examples) == _SHOWN:
            break
    return list(examples.values())


def _clarity(outcome: JudgedMatchup) -> tuple[bool, float]:
    assert outcome.chance is not None
    return not any(outcome.verdict.failures), abs(outcome.chance - 0.5)


def _example(prompt: Conversation, outcome: JudgedMatchup) -> dict[str, Any]:
    failure_a, failure_b = outcome.verdict.failures
    return {
        "prompt": with_roles(prompt),
        "last_turn": prompt.turns[-1].text,
        "category": outcome.matchup.category,
        "p_a": outcome.chance,
        "a": _side(outcome.matchup.a, outcome.grade_a, failure_a),
        "b": _side(outcome.matchup.b, outcome.grade_b, failure_b),
    }


def _side(answer: MaybeAnswer, grade: Grade, failure: str | None) -> dict[str, Any]:
    return {
        "answer": None if isinstance(answer, Failure) else with_roles(answer),
        "grade": grade.score,
        "failure": failure,
        "critique": next(iter(grade.feedback), None),
    }
