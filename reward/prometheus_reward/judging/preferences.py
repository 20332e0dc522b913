"""Choosing preference pairs, each a chosen and a rejected answer, from a prompt's candidates."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_reward.errors import Failure
from prometheus_reward.judging.connected_judge import ConnectedJudge
from prometheus_reward.judging.ranking import (
    MAX_CANDIDATES,
    Match,
    Method,
    Tournament,
    distinct,
    failures_in,
    without_winner,
)
from prometheus_reward.judging.rules import broken_rule
from prometheus_reward.results import RULES, Verdict
from prometheus_reward.rows import Group

# Expected grades almost never tie, and a smaller gap is noise. This is a fifth of a grade, or a 0.525 win probability.
DEFAULT_MIN_GAP = 0.05
# The number of pairs grows as n². This many candidates make half a million rows, or 65,000 judgments, for one prompt.
_MAX_FOR_EVERY_PAIR: dict[Method, int] = {"absolute": 1024, "pairwise": 256}


@dataclass(frozen=True)
class Preference:
    """A better and a worse answer, as indexes into their group's answers."""

    chosen: int
    rejected: int
    gap: float
    """The difference of the rewards, or of the two win probabilities."""


@dataclass(frozen=True)
class Preferences:
    """One group's pairs, or why it has none."""

    pairs: list[Preference] = field(default_factory=list)
    dropped: str | None = None
    """Why there are no pairs although nothing went wrong."""
    error: str | None = None
    failures: dict[int, str] = field(default_factory=dict)
    """The rule or the error of each candidate that had one, by its index."""


async def find_preferences(
    judge: ConnectedJudge, groups: Sequence[Group], method: Method, every_pair: bool, min_gap: float
) -> list[Preferences]:
    """Pair each group's best answer with its worst, or form every pair. Keep those with a gap of at least `min_gap`."""
    limit = _MAX_FOR_EVERY_PAIR[method] if every_pair else MAX_CANDIDATES
    results = {i: result for i, group in enumerate(groups) if (result := _without_judging(group, limit))}
    contested = [i for i in range(len(groups)) if i not in results]
    judge_groups = _by_grades if method == "absolute" else _by_comparisons
    judged = await judge_groups(judge, [groups[i] for i in contested], every_pair)
    for i, preferences in zip(contested, judged, strict=True):
        results[i] = _keep_clear_gaps(preferences, min_gap)
    return [results[i] for i in range(len(groups))]


def _without_judging(group: Group, limit: int) -> Preferences | None:
    """Return the result for a group that can have no pair whatever the judge says, and None for any other."""
    task, answers = group
    if isinstance(task, Failure):
        return Preferences(error=task.message)
    count = len(distinct(answers))
    if count > limit:
        return Preferences(error=f"too many completions: with these options a prompt has at most {limit:,}")
    if count >= 2:
        return None
    for answer in answers:
        if isinstance(answer, Failure):
            return Preferences(error=answer.message)
        if rule := broken_rule(answer, task.prompt):  # A policy that has collapsed must count as failing.
            return Preferences(error=without_winner({0: rule}).error)
    return Preferences(dropped="fewer than two distinct completions")


def _keep_clear_gaps(preferences: Preferences, min_gap: float) -> Preferences:
    clear = [pair for pair in preferences.pairs if pair.gap >= min_gap and pair.gap > 0]
    if clear:
        return Preferences(clear, failures=preferences.failures)
    if preferences.error and not preferences.pairs:
        return preferences
    return Preferences(dropped="gap below the minimum", failures=preferences.failures)


async def _by_grades(judge: ConnectedJudge, groups: Sequence[Group], every_pair: bool) -> list[Preferences]:
    results = []
    for (_, answers), ranking in zip(groups, await judge.rank(groups, "absolute"), strict=True):
        all_rewards = dict(enumerate(ranking.rewards or []))
        firsts = set(distinct(answers))
        # The rewards keep the ranking's order, which has settled the ties.
        rewards = {i: reward for i in ranking.order or [] if i in firsts and (reward := all_rewards[i]) is not None}
        pairs = [Preference(a, b, rewards[a] - rewards[b]) for a, b in _better_and_worse(rewards, every_pair)]
        error = ranking.error or next(iter(ranking.failures.values()), None)
        results.append(Preferences(pairs, error=error, failures=ranking.failures))
    return results


async def _by_comparisons(judge: ConnectedJudge, groups: Sequence[Group], every_pair: bool) -> list[Preferences]:
    if every_pair:
        schedules = [list(itertools.combinations(distinct(answers), 2)) for _, answers in groups]
        return [_from_verdicts(verdicts, failures={}) for verdicts in await judge.play(groups, schedules)]

    # A tournament finds the best and the worst. Then those two meet, unless they have already.
    tournaments = await judge.tournaments(groups)
    finals = [_best_against_worst(tournament) for tournament in tournaments]
    unplayed = [
        [match for match in final if match not in tournament.verdicts]
        for final, tournament in zip(finals, tournaments, strict=True)
    ]
    results = []
    for tournament, final, further in zip(tournaments, finals, await judge.play(groups, unplayed), strict=True):
        if tournament.error:
            results.append(Preferences(error=tournament.error, failures=tournament.failures))
        else:
            verdicts = tournament.verdicts | further
            results.append(_from_verdicts({match: verdicts[match] for match in final}, tournament.failures))
    return results


def _better_and_worse(standings: Mapping[int, float], every_pair: bool) -> list[Match]:
    """Return the best player paired with the worst, or every pair. In each pair the better one comes first."""
    order = sorted(standings, key=lambda player: -standings[player])
    if not every_pair and len(order) > 2:
        order = [order[0], order[-1]]
    return list(itertools.combinations(order, 2))


def _best_against_worst(tournament: Tournament) -> list[Match]:
    """Return the match of the best and the worst, if there are two. If they have met, they keep their sides."""
    if tournament.error or not tournament.players:
        return []
    rates = tournament.win_rates()
    # The answer with more appeals loses a tie. The win rates are rounded, so that floating-point noise can't hide one.
    players = sorted(tournament.players, key=lambda player: len(tournament.appeals_of(player)))
    standings = {player: round(rates[player], 12) for player in players}
    standings |= {index: -1 for index, cause in tournament.failures.items() if cause in RULES}
    matches = _better_and_worse(standings, every_pair=False)
    return [(b, a) if (b, a) in tournament.verdicts else (a, b) for a, b in matches]


def _from_verdicts(verdicts: Mapping[Match, Verdict], failures: dict[int, str]) -> Preferences:
    failures = failures | failures_in(verdicts)
    for verdict in verdicts.values():
        if verdict.blame == "judge":  # Dropping only this pair would look as if the judge had found no gap.
            return Preferences(error=verdict.error, failures=failures)
    # An answer that broke a rule loses. One that can't be read has no known quality, so it is in no pair.
    unreadable = {player for player, cause in failures.items() if cause not in RULES}
    pairs = []
    for (a, b), verdict in verdicts.items():
        if verdict.p_a is not None and not unreadable & {a, b}:
            chosen, rejected = (a, b) if verdict.p_a >= 0.5 else (b, a)
            pairs.append(Preference(chosen, rejected, gap=abs(2 * verdict.p_a - 1)))
    errors = [verdict.error for verdict in verdicts.values() if verdict.error] or list(failures.values())
    return Preferences(pairs, error=errors[0] if errors else None, failures=failures)
