"""The judge as a reward function: for TRL, or for one sample at a time."""

from prometheus_reward.rewards.reward import AsyncJudgeReward, BaseJudgeReward, JudgeReward
from prometheus_reward.rewards.rollout import HeadStart, Rollout, Sampled
from prometheus_reward.rewards.sample_reward import SampleNotJudged, SampleReward, Scored
from prometheus_reward.rewards.scoring import GROUP_OF_ONE

__all__ = [
    "GROUP_OF_ONE",
    "AsyncJudgeReward",
    "BaseJudgeReward",
    "HeadStart",
    "JudgeReward",
    "Rollout",
    "SampleNotJudged",
    "SampleReward",
    "Sampled",
    "Scored",
]
