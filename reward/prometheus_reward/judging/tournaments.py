"""Who meets whom in a group, and the standings that follow from grades or verdicts."""

import itertools
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, get_args

from prometheus_reward.errors import InputError
from prometheus_reward.results import Grade, Ranking, Verdict
from prometheus_reward.rows import Conversation, MaybeAnswer

Method = Literal["absolute", "pairwise"]
Match = tuple[int, int]

MAX_OPPONENTS = 8
MAX_CANDIDATES = 4096


def check_method(method: str) -> None:
    if method not in get_args(Method):
        raise InputError(f"`method` must be 'absolute' or 'pairwise', not {method!r}.")


def distinct(answers: Sequence[MaybeAnswer], skip: Collection[int] = ()) -> list[int]:
    """The index of each distinct answer's first occurrence. Outer white space makes no difference."""
    first: dict[Conversation, int] = {}
    for i, answer in enumerate(answers):
        if i not in skip and isinstance(answer, Conversation):
            first.setdefault(answer.stripped(), i)
    return list(first.values())


def seeded(answers: Sequence[MaybeAnswer], skip: Collection[int] = ()) -> list[int]:
    """The distinct answers sorted by text, so that the order in which they came doesn't decide who meets whom."""
    return sorted(distinct(answers, skip), key=lambda i: _sort_key(answers[i]))


def _sort_key(answer: MaybeAnswer) -> tuple[str, str]:
    return answer.text if isinstance(answer, Conversation) else "", repr(answer)


def schedule(players: Sequence[int], opponents: int = MAX_OPPONENTS) -> list[Match]:
    """All against all in a small group. In a large one, each meets its nearest `opponents` round a circle."""
    size = len(players)
    if size - 1 <= opponents:
        return list(itertools.combinations(players, 2))
    steps = range(1, opponents // 2 + 1)
    return [(players[seat], players[(seat + step) % size]) for seat in range(size) for step in steps]


def failures_in(verdicts: Mapping[Match, Verdict]) -> dict[int, str]:
    """The players that broke a rule or that the judge couldn't read, and why."""
    failures = {}
    for match, verdict in verdicts.items():
        for player, cause in zip(match, verdict.failures, strict=True):
            if cause:
                failures[player] = cause
    return failures


def win_rates(verdicts: Mapping[Match, Verdict]) -> dict[int, float]:
    """Each player's mean win probability. A player that failed has none, and loses to all others."""
    failed = failures_in(verdicts)
    wins: dict[int, list[float]] = {}
    for (a, b), verdict in verdicts.items():
        p_a = verdict.p_a
        if a in failed:
            p_a = 0
        elif b in failed:
            p_a = 1
        if p_a is not None:
            wins.setdefault(a, []).append(p_a)
            wins.setdefault(b, []).append(1 - p_a)
    return {player: statistics.fmean(results) for player, results in wins.items() if player not in failed}


def rank_by_grades(grades: Sequence[Grade]) -> Ranking:
    failures = {i: cause for i, grade in enumerate(grades) if (cause := grade.error or grade.rule)}
    if len(failures) == len(grades):
        return without_winner(failures)
    rewards = [grade.reward for grade in grades]
    judged = {i: reward for i, reward in enumerate(rewards) if reward is not None}
    # An answer that broke a rule comes after an honest one with the same lowest reward.
    order = sorted(judged, key=lambda i: (i in failures, -judged[i]))
    return Ranking(order[0], rewards, order, failures=failures)


def without_winner(failures: dict[int, str]) -> Ranking:
    cause = next(iter(failures.values()), "the list is empty")
    # Summaries count errors by what stands before the colon, which the name of a rule lacks.
    error = cause if ":" in cause else f"no usable candidate: {cause}"
    return Ranking(error=error, failures=failures)
