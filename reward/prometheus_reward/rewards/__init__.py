"""The judge as a reward function: for TRL, or for one sample at a time."""

from prometheus_reward.rewards.reward import AsyncJudgeReward, BaseJudgeReward, JudgeReward
from prometheus_reward.rewards.sample_reward import SampleNotJudged, SampleReward, Scored
from prometheus_reward.rewards.sampled_batch import Sampled, SampledBatch
from prometheus_reward.rewards.scoring import GROUP_OF_ONE
