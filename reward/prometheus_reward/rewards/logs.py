"""What the reward function reports through TRL's logging."""

import contextlib
import re
import statistics
from collections.abc import Sequence

from prometheus_reward.judging import Breakdown
from prometheus_reward.rewards.scoring import Outcome
from prometheus_reward.rows import Conversation, MaybeAnswer, MaybeTask, Task

# MLflow, the strictest of the trackers, refuses other characters and names over 250.
_NOT_IN_A_NAME = re.compile(r"[^\w:-]+")
_MAX_NAME = 200


def metrics(outcomes: Sequence[Outcome], answers: Sequence[MaybeAnswer]) -> dict[str, float]:
    """A batch's figures. One that the batch doesn't define is left out."""
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    empty, forged = failures.count("empty"), failures.count("forged_verdict")
    figures = {
        "failed/empty": empty / len(outcomes),
        "failed/forged_verdict": forged / len(outcomes),
        "failed/unreadable": (len(failures) - empty - forged) / len(outcomes),
        "unjudged": sum(outcome.error is not None for outcome in outcomes) / len(outcomes),
        "with_appeals": sum(bool(outcome.appeals) for outcome in outcomes) / len(outcomes),
    }
    if masses := [outcome.label_mass for outcome in outcomes if outcome.label_mass is not None]:
        figures["label_mass"] = statistics.fmean(masses)
    rewards = [outcome.reward for outcome in outcomes if outcome.reward is not None]
    lengths = [
        len(answer.text)
        for answer, outcome in zip(answers, outcomes, strict=True)
        if outcome.reward is not None and isinstance(answer, Conversation)
    ]
    with contextlib.suppress(statistics.StatisticsError):  # Too few rewards, or all equal.
        figures["mean"] = statistics.fmean(rewards)
        figures["spread"] = statistics.pstdev(rewards)
        figures["length_correlation"] = statistics.correlation(rewards, lengths)
    return figures


def breakdown(outcomes: Sequence[Outcome], tasks: Sequence[MaybeTask], every_criterion: bool) -> dict[str, float]:
    """The mean reward under each weighted rubric and each tag, and how often each criterion is met."""
    parts = Breakdown()
    for outcome, task in zip(outcomes, tasks, strict=True):
        if isinstance(task, Task):
            parts.add(task.prompt, outcome.rubrics, outcome.criteria)
    figures = {}
    for kind, means in parts.means(every_criterion).items():
        for name, mean in means.items():
            figures[f"{kind}/{_NOT_IN_A_NAME.sub(' ', name)[:_MAX_NAME].strip()}"] = mean
    return figures


def columns(outcomes: Sequence[Outcome]) -> dict[str, list[str]]:
    """What stands beside each logged completion."""
    return {
        "critique": [outcome.critique for outcome in outcomes],
        "parts": [_parts_in_words(outcome) for outcome in outcomes],
        "appeals": ["\n".join(outcome.appeals) for outcome in outcomes],
        "failure": [outcome.failure or "" for outcome in outcomes],
        "error": [outcome.error or "" for outcome in outcomes],
    }


def _parts_in_words(outcome: Outcome) -> str:
    lines = [f"{reward:.2f} {name}" for name, reward in outcome.rubrics.items()]
    lines += [f"{each.met:.2f} {each.text} ({each.points:+g})" for each in outcome.criteria]
    return "\n".join(lines)
