"""The matchups most worth reading."""

from collections.abc import Sequence
from typing import Any, Literal

from prometheus_reward.errors import Failure
from prometheus_reward.reports import with_roles
from prometheus_reward.results import Grade
from prometheus_reward.rows import Conversation, MaybeAnswer
from prometheus_reward.versus.matchups import Outcome

_SHOWN = 5


def clearest(outcomes: Sequence[Outcome], winner: Literal["A", "B"]) -> list[dict[str, Any]]:
    """That side's clearest wins, one for each prompt. Wins by the other's failure come last, since they show least."""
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


def _clarity(outcome: Outcome) -> tuple[bool, float]:
    assert outcome.chance is not None
    return not any(outcome.verdict.failures), abs(outcome.chance - 0.5)


def _example(prompt: Conversation, outcome: Outcome) -> dict[str, Any]:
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
