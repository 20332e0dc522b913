"""Does the judge agree with itself? These checks need no labels."""

import itertools
from collections.abc import Iterator, Sequence

from prometheus_reward.audit.data import Pair
from prometheus_reward.audit.evidence import GRADE_TIE_BAND, Compared, Evidence, Graded, rival_groups
from prometheus_reward.reports import Estimate, stats
from prometheus_reward.rows import Conversation, Task

_MAX_GROUP = 16


def measure(evidence: Evidence) -> dict[str, Estimate]:
    # The probability that A wins when it is shown first, and when it is shown second.
    orders = [(each.question, *each.verdict.orders) for each in evidence.compared if each.verdict.orders]
    rivals = list(_graded_rivals(evidence))
    return {
        "alpha over critiques": _alpha_over_critiques(evidence.graded),
        "transitive triples": _transitive_triples(evidence.compared),
        "orders disagree": stats.share(
            [(question, (first - 0.5) * (second - 0.5) < 0) for question, first, second in orders]
        ),
        "win probability of position A": stats.mean(
            [(question, (first + 1 - second) / 2) for question, first, second in orders], (0, 1)
        ),
        "grading agrees with comparing": _grading_agrees_with_comparing(evidence),
        "tied comparisons": stats.share([(each.question, each.verdict.winner == "tie") for each in evidence.compared]),
        "tied expected grades": stats.share([(a.question, abs(a.score - b.score) < GRADE_TIE_BAND) for a, b in rivals]),
        "tied sampled grades": stats.share([(a.question, a.sampled[0] == b.sampled[0]) for a, b in rivals]),
    }


def _graded_rivals(evidence: Evidence) -> Iterator[tuple[Graded, Graded]]:
    """Yield the grades of every two distinct answers to one task."""
    for group in rival_groups(each.response for each in evidence.graded):
        for a, b in itertools.combinations(group[:_MAX_GROUP], 2):
            if sides := evidence.grades_of(Pair(a, b)):
                yield sides


def _alpha_over_critiques(graded: Sequence[Graded]) -> Estimate:
    """Return how well a response's critiques agree on the grade.

    It takes two critiques or more, and only the responses that have the full number of them count.
    """
    critiques = max((len(each.sampled) for each in graded), default=0)
    rows = [(each.question, each.sampled) for each in graded if critiques > 1 and len(each.sampled) == critiques]
    return stats.estimate(stats.alpha, rows)


def _grading_agrees_with_comparing(evidence: Evidence) -> Estimate:
    rows = []
    for each in evidence.compared:
        if sides := evidence.grades_of(each.pair):
            a, b = sides
            rows.append((each.question, stats.concordance(a.score - b.score, each.lead_of_a)))
    return stats.share(rows)


def _transitive_triples(compared: Sequence[Compared]) -> Estimate:
    """Return the share of triples whose wins form no cycle, among those with three comparisons and no exact tie."""
    wins_by_task: dict[Task, set[tuple[Conversation, Conversation]]] = {}
    for each in compared:
        if each.lead_of_a == 0:
            continue
        a, b = each.pair.a.answer, each.pair.b.answer
        winner_and_loser = (a, b) if each.lead_of_a > 0 else (b, a)
        wins_by_task.setdefault(each.pair.a.task, set()).add(winner_and_loser)

    rows = []
    for task, wins in wins_by_task.items():
        answers = sorted({answer for win in wins for answer in win}, key=lambda answer: (answer.text, repr(answer)))
        for triple in itertools.combinations(answers[:_MAX_GROUP], 3):
            winners = [winner for winner, loser in itertools.permutations(triple, 2) if (winner, loser) in wins]
            if len(winners) == 3:
                is_circle = len(set(winners)) == 3
                rows.append((task.prompt, not is_circle))
    return stats.share(rows)
