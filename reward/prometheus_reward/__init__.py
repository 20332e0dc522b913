"""Rewards and preference labels for TRL from a Prometheus-style judge."""

from prometheus_reward.errors import InputError, JudgeError, JudgeUnavailable
from prometheus_reward.judge import Judge
from prometheus_reward.results import CriterionGrade, Grade, Ranking, Verdict
from prometheus_reward.rewards import AsyncJudgeReward, JudgeReward
from prometheus_reward.rows import Checklist, Rubric

__all__ = [
    "AsyncJudgeReward",
    "Checklist",
    "CriterionGrade",
    "Grade",
    "InputError",
    "Judge",
    "JudgeError",
    "JudgeReward",
    "JudgeUnavailable",
    "Ranking",
    "Rubric",
    "Verdict",
]
