"""Preference pairs from a prompt's candidates, and the dataset formats that TRL trains on."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from prometheus_reward.errors import Failure
from prometheus_reward.judging import tournaments
from prometheus_reward.judging.session import Answer, Judging, MaybeTask, distinct, seeded
from prometheus_reward.judging.tournaments import Match, Method, Preference
from prometheus_reward.prompts import Rule
from prometheus_reward.results import Verdict
from prometheus_reward.rows import Text

# A fifth of a grade, or a win probability of 0.525. Expected grades almost never tie, and less than this is noise.
DEFAULT_MIN_GAP = 0.05
Group = tuple[MaybeTask, Sequence[Answer]]


@dataclass(frozen=True)
class Preferences:
    pairs: list[Preference] = field(default_factory=list)
    dropped: str | None = None
    """Why there are no pairs, where that is no error."""
    error: str | None = None
    failures: dict[int, str] = field(default_factory=dict)
    """The rule or the error of each candidate that had one, by its index."""


async def preferences(
    judging: Judging, groups: Sequence[Group], method: Method, every_pair: bool, min_gap: float
) -> list[Preferences]:
    """Each group's best against its worst, or every pair, where the gap is at least `min_gap`."""
    players = [distinct(answers) for _, answers in groups]
    contested = [
        (task, answers if len(each) > 1 else []) for (task, answers), each in zip(groups, players, strict=True)
    ]
    by = _by_grades if method == "absolute" else _by_comparisons
    return [
        _sifted(group, len(each), found, min_gap)
        for group, each, found in zip(groups, players, await by(judging, contested, every_pair), strict=True)
    ]


def _sifted(group: Group, texts: int, found: Preferences, min_gap: float) -> Preferences:
    task, answers = group
    if isinstance(task, Failure):
        return Preferences(error=task.message)
    if texts < 2:
        unreadable = next((answer.message for answer in answers if isinstance(answer, Failure)), None)
        return (
            Preferences(error=unreadable) if unreadable else Preferences(dropped="fewer than two distinct completions")
        )
    if pairs := [pair for pair in found.pairs if pair.gap >= min_gap and pair.gap > 0]:
        return Preferences(pairs, failures=found.failures)
    if found.error and not found.pairs:
        return found
    return Preferences(dropped="gap below the minimum", failures=found.failures)


async def _by_grades(judging: Judging, groups: Sequence[Group], every_pair: bool) -> list[Preferences]:
    found = []
    for (_, answers), ranked in zip(groups, await judging.rank(groups, "absolute"), strict=True):
        graded = dict(enumerate(ranked.rewards or []))
        rewards = {i: reward for i in distinct(answers) if (reward := graded.get(i)) is not None}
        error = ranked.error or next(iter(ranked.failures.values()), None)
        found.append(Preferences(tournaments.preferences_by_reward(rewards, every_pair), None, error, ranked.failures))
    return found


async def _by_comparisons(judging: Judging, groups: Sequence[Group], every_pair: bool) -> list[Preferences]:
    fields = [seeded(answers) for _, answers in groups]
    schedules = [
        tournaments.schedule(len(each), len(each) if every_pair else tournaments.MAX_OPPONENTS) for each in fields
    ]
    played = await _play(judging, groups, fields, schedules)
    wanted = (
        schedules if every_pair else [_best_and_worst(len(each), v) for each, v in zip(fields, played, strict=True)]
    )
    unplayed = [[match for match in matches if match not in v] for matches, v in zip(wanted, played, strict=True)]
    played = [old | new for old, new in zip(played, await _play(judging, groups, fields, unplayed), strict=True)]
    return list(map(_found, fields, wanted, played))


def _found(players: list[int], wanted: list[Match], verdicts: dict[Match, Verdict]) -> Preferences:
    failures = tournaments.failures_in(verdicts)
    # One that broke a rule loses. One that can't be read has no known quality, so it is in no pair.
    unread = {player for player, why in failures.items() if why not in get_args(Rule)}
    pairs = [
        tournaments.preference_of((players[a], players[b]), p_a)
        for a, b in wanted
        if (p_a := verdicts[a, b].p_a) is not None and not unread & {a, b}
    ]
    error = next(itertools.chain(filter(None, (each.error for each in verdicts.values())), failures.values()), None)
    return Preferences(pairs, error=error, failures={players[player]: why for player, why in failures.items()})


def _best_and_worst(size: int, verdicts: dict[Match, Verdict]) -> list[Match]:
    standings = {player: rate for player, rate in enumerate(tournaments.win_rates(size, verdicts)) if rate is not None}
    standings |= {player: -1 for player, why in tournaments.failures_in(verdicts).items() if why in get_args(Rule)}
    ends = tournaments.preferences_by_reward(standings, every_pair=False)
    return [(min(end.chosen, end.rejected), max(end.chosen, end.rejected)) for end in ends]


async def _play(
    judging: Judging, groups: Sequence[Group], fields: list[list[int]], schedules: list[list[Match]]
) -> list[dict[Match, Verdict]]:
    rows = [
        (task, answers[each[a]], answers[each[b]])
        for (task, answers), each, matches in zip(groups, fields, schedules, strict=True)
        for a, b in matches
    ]
    verdicts = iter(await judging.compare(rows))
    return [{match: next(verdicts) for match in matches} for matches in schedules]


def in_prompts_form(prompt: Text, completion: Any) -> Text:
    """TRL wants a prompt and its completions to be both plain or both chat."""
    if isinstance(completion, list):
        return "\n\n".join(str(m.get("content") or "") for m in completion) if isinstance(prompt, str) else completion
    return str(completion) if isinstance(prompt, str) else [{"role": "assistant", "content": str(completion)}]


def split_prompt(prompt: Any, chosen: Any, rejected: Any) -> tuple[Any, Any, Any]:
    """A labelled pair's prompt and two completions, also where the completions begin with the prompt."""
    if isinstance(chosen, list) and isinstance(rejected, list) and len(chosen) > 1:
        # Whole conversations. Some datasets repeat the last question as a plain `prompt` beside them.
        shared = sum(
            1
            for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))
        )
        if shared and isinstance(chosen[0], dict) and chosen[0].get("role") != "assistant":
            return chosen[:shared], chosen[shared:], rejected[shared:]
    if prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        shared = _shared_text(chosen, rejected)
        return chosen[:shared], chosen[shared:], rejected[shared:]
    return prompt, chosen, rejected


def _shared_text(first: str, second: str) -> int:
    """Where the prompt ends: after the last "Assistant:" that both share, else at the last word that they share."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071
    if (turn := common.rfind("\nAssistant:")) >= 0:
        return turn + len("\nAssistant:")
    return max(common.rfind(" "), common.rfind("\n"), 0)
