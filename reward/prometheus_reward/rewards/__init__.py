"""The judge as a TRL reward function."""

from prometheus_reward.rewards.logs import FAILURE_COLUMN
from prometheus_reward.rewards.reward import SAMPLED_COLUMN, AsyncJudgeReward, BaseJudgeReward, JudgeReward, Sampled
from prometheus_reward.rewards.scoring import GROUP_OF_ONE

__all__ = [
    "FAILURE_COLUMN",
    "GROUP_OF_ONE",
    "SAMPLED_COLUMN",
    "AsyncJudgeReward",
    "BaseJudgeReward",
    "JudgeReward",
    "Sampled",
]
