"""The judge as a TRL reward function."""

from prometheus_reward.rewards.reward import AsyncJudgeReward, BaseJudgeReward, JudgeReward
from prometheus_reward.rewards.rollout import HeadStart, Rollout, Sampled
from prometheus_reward.rewards.scoring import GROUP_OF_ONE

__all__ = ["GROUP_OF_ONE", "AsyncJudgeReward", "BaseJudgeReward", "HeadStart", "JudgeReward", "Rollout", "Sampled"]
