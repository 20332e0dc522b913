"""Does the judge agree with itself? These checks need no labels."""

import itertools

from prometheus_reward.audit import stats
from prometheus_reward.audit.evidence import Evidence, groups
from prometheus_reward.audit.stats import Estimate
from prometheus_reward.judging import DEFAULT_MIN_GAP
from prometheus_reward.rows import Task

_MAX_GROUP = 16


def measure(evidence: Evidence) -> dict[str, Estimate]:
    grades = evidence.by_text
    repeats = max((len(each.sampled) for each in evidence.graded), default=0)
    repeated = [(each.question, each.sampled) for each in evidence.graded if len(each.sampled) == repeats > 1]
    orders = [(each.question, *each.verdict.orders) for each in evidence.compared if each.verdict.orders]
    both_ways = [
        (each.question, stats.concordance(a.score - b.score, each.p_a - 0.5))
        for each in evidence.compared
        for a, b in [evidence.grades_of(each.pair)]
        if a and b
    ]
    rivals = [
        (grades[a.task, a.text], grades[b.task, b.text])
        for group in groups(each.response for each in evidence.graded)
        for a, b in itertools.combinations(group[:_MAX_GROUP], 2)
    ]
    return {
        "alpha over critiques": stats.estimate(stats.alpha, repeated),
        "transitive triples": stats.mean(_transitive(evidence)),
        "orders disagree": stats.mean(
            [(prompt, (first - 0.5) * (second - 0.5) < 0) for prompt, first, second in orders]
        ),
        "win probability of position A": stats.mean(
            [(prompt, (first + 1 - second) / 2) for prompt, first, second in orders]
        ),
        "grading agrees with comparing": stats.mean(both_ways),
        "tied comparisons": stats.mean([(each.question, each.verdict.winner == "tie") for each in evidence.compared]),
        "tied expected grades": stats.mean(
            [(a.question, abs(a.score - b.score) < 4 * DEFAULT_MIN_GAP) for a, b in rivals]
        ),
        "tied sampled grades": stats.mean([(a.question, a.sampled[0] == b.sampled[0]) for a, b in rivals]),
    }


def _transitive(evidence: Evidence) -> list[tuple[str, float]]:
    """For each three responses that all met and none tied exactly, whether the wins form no circle."""
    wins: dict[Task, set[tuple[str, str]]] = {}
    for each in evidence.compared:
        if each.p_a != 0.5:
            a, b = each.pair.a.text, each.pair.b.text
            wins.setdefault(each.pair.a.task, set()).add((a, b) if each.p_a > 0.5 else (b, a))
    return [
        (task.prompt, len({winner for winner, _ in played}) < 3)
        for task, won in wins.items()
        for triple in itertools.combinations(sorted({text for match in won for text in match})[:_MAX_GROUP], 3)
        if len(played := won & set(itertools.permutations(triple, 2))) == 3
    ]
