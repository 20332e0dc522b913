"""Tournaments and preference pairs, as pure functions of grades and win probabilities."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from prometheus_reward.results import Grade, Ranking, Verdict

Method = Literal["absolute", "pairwise"]
Match = tuple[int, int]

MAX_OPPONENTS = 8
MAX_CANDIDATES = 4096


@dataclass(frozen=True)
class Preference:
    chosen: int
    rejected: int
    gap: float
    """From 0 to 1: the difference of the rewards, or of the two win probabilities."""


def rank_by_grades(grades: Sequence[Grade]) -> Ranking:
    failures = {i: failure for i, grade in enumerate(grades) if (failure := grade.error or grade.rule)}
    rewards = [grade.reward for grade in grades]
    judged = {i: reward for i, reward in enumerate(rewards) if reward is not None}
    if not judged:
        return without_winner(failures)
    order = sorted(judged, key=lambda i: (i in failures, -judged[i]))
    if order[0] in failures:
        return without_winner(failures)
    return Ranking(order[0], rewards, order, failures=failures)


def without_winner(failures: dict[int, str]) -> Ranking:
    cause = next(iter(failures.values()), "the list is empty")
    return Ranking(error=cause if ":" in cause else f"no usable candidate: {cause}", failures=failures)


def schedule(size: int, opponents: int = MAX_OPPONENTS) -> list[Match]:
    """All against all in a small group. In a large one each meets its nearest `opponents` round a circle."""
    if size - 1 <= opponents:
        return list(itertools.combinations(range(size), 2))
    return [(i, (i + step) % size) for i in range(size) for step in range(1, opponents // 2 + 1)]


def failures_in(verdicts: Mapping[Match, Verdict]) -> dict[int, str]:
    """The players that broke a rule or that the judge couldn't read, and why."""
    return {
        player: why for match, each in verdicts.items() for player, why in zip(match, each.failures, strict=True) if why
    }


def win_rates(size: int, verdicts: Mapping[Match, Verdict]) -> list[float | None]:
    """Each player's mean win probability. One that failed has none, and loses to all others."""
    failed, wins = failures_in(verdicts), [list[float]() for _ in range(size)]
    for (a, b), verdict in verdicts.items():
        p_a = 0 if a in failed else 1 if b in failed else verdict.p_a
        if p_a is not None:
            wins[a].append(p_a)
            wins[b].append(1 - p_a)
    return [sum(each) / len(each) if each and player not in failed else None for player, each in enumerate(wins)]


def preferences_by_reward(rewards: Mapping[int, float], every_pair: bool) -> list[Preference]:
    """The best against the worst, or every pair."""
    order = sorted(rewards, key=lambda i: -rewards[i])
    if not every_pair:
        del order[1:-1]
    return [Preference(a, b, rewards[a] - rewards[b]) for a, b in itertools.combinations(order, 2)]


def preference_of(match: Match, p_a: float) -> Preference:
    a, b = match if p_a >= 0.5 else match[::-1]
    return Preference(a, b, abs(2 * p_a - 1))
