"""Preference pairs from a prompt's candidates."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_reward.errors import Failure
from prometheus_reward.judging import tournaments
from prometheus_reward.judging.connected_judge import ConnectedJudge
from prometheus_reward.judging.tournaments import Match, Method
from prometheus_reward.results import RULES, Verdict
from prometheus_reward.rows import Group

# A fifth of a grade, or a win probability of 0.525. Expected grades almost never tie, and less than this is noise.
DEFAULT_MIN_GAP = 0.05


@dataclass(frozen=True)
class Preference:
    """Two indexes into a group's answers."""

    chosen: int
    rejected: int
    gap: float
    """From 0 to 1: the difference of the rewards, or of the two win probabilities."""


@dataclass(frozen=True)
class Preferences:
    """What comes of one group."""

    pairs: list[Preference] = field(default_factory=list)
    dropped: str | None = None
    """Why there are no pairs, where that is no error."""
    error: str | None = None
    failures: dict[int, str] = field(default_factory=dict)
    """The rule or the error of each candidate that had one, by its index."""


async def find_preferences(
    judge: ConnectedJudge, groups: Sequence[Group], method: Method, every_pair: bool, min_gap: float
) -> list[Preferences]:
    """Each group's best against its worst, or every pair, where the gap is at least `min_gap`."""
    results = {i: result for i, group in enumerate(groups) if (result := _without_judging(group))}
    contested = [i for i in range(len(groups)) if i not in results]
    judge_groups = _by_grades if method == "absolute" else _by_comparisons
    judged = await judge_groups(judge, [groups[i] for i in contested], every_pair)
    for i, preferences in zip(contested, judged, strict=True):
        results[i] = _keep_clear_gaps(preferences, min_gap)
    return [results[i] for i in range(len(groups))]


def _without_judging(group: Group) -> Preferences | None:
    """The result for a group that can have no pair, whatever the judge says."""
    task, answers = group
    if isinstance(task, Failure):
        return Preferences(error=task.message)
    if len(tournaments.distinct(answers)) >= 2:
        return None
    for answer in answers:
        if isinstance(answer, Failure):
            return Preferences(error=answer.message)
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
        rewards = {i: reward for i in tournaments.distinct(answers) if (reward := all_rewards.get(i)) is not None}
        pairs = [Preference(a, b, rewards[a] - rewards[b]) for a, b in _better_and_worse(rewards, every_pair)]
        error = ranking.error or next(iter(ranking.failures.values()), None)
        results.append(Preferences(pairs, error=error, failures=ranking.failures))
    return results


async def _by_comparisons(judge: ConnectedJudge, groups: Sequence[Group], every_pair: bool) -> list[Preferences]:
    seatings = [tournaments.seeded(answers) for _, answers in groups]
    if every_pair:
        played = await judge.play(groups, [list(itertools.combinations(players, 2)) for players in seatings])
        return [_from_verdicts(list(verdicts), verdicts) for verdicts in played]

    # A tournament finds the best and the worst. Then those two meet, unless they have already.
    played = await judge.play(groups, [tournaments.schedule(players) for players in seatings])
    finals = list(map(_best_against_worst, seatings, played))
    unplayed = [
        [match for match in final if match not in verdicts] for final, verdicts in zip(finals, played, strict=True)
    ]
    for verdicts, further in zip(played, await judge.play(groups, unplayed), strict=True):
        verdicts.update(further)
    return list(map(_from_verdicts, finals, played))


def _better_and_worse(standings: Mapping[int, float], every_pair: bool) -> list[Match]:
    """The best with the worst, or every pair. The better one comes first."""
    order = sorted(standings, key=lambda player: -standings[player])
    if not every_pair and len(order) > 2:
        order = [order[0], order[-1]]
    return list(itertools.combinations(order, 2))


def _best_against_worst(players: list[int], verdicts: Mapping[Match, Verdict]) -> list[Match]:
    """That one match with its players in seating order, or no match if fewer than two have a standing."""
    rates = tournaments.win_rates(verdicts)
    standings = {player: rates[player] for player in players if player in rates}
    for player, cause in tournaments.failures_in(verdicts).items():
        if cause in RULES:
            standings[player] = -1
    matches = _better_and_worse(standings, every_pair=False)
    return [(a, b) if players.index(a) < players.index(b) else (b, a) for a, b in matches]


def _from_verdicts(matches: list[Match], verdicts: Mapping[Match, Verdict]) -> Preferences:
    failures = tournaments.failures_in(verdicts)
    # An answer that broke a rule loses. One that can't be read has no known quality, so it is in no pair.
    unreadable = {player for player, cause in failures.items() if cause not in RULES}
    pairs = []
    for a, b in matches:
        p_a = verdicts[a, b].p_a
        if p_a is not None and not unreadable & {a, b}:
            chosen, rejected = (a, b) if p_a >= 0.5 else (b, a)
            pairs.append(Preference(chosen, rejected, gap=abs(2 * p_a - 1)))
    errors = [verdict.error for verdict in verdicts.values() if verdict.error] or list(failures.values())
    return Preferences(pairs, error=errors[0] if errors else None, failures=failures)
