"""GRPO and RLOO. Both keep TRL's advantages, and only make sure that a failed completion comes last in its group."""

import logging
from dataclasses import dataclass

import trl

from prometheus_reward import InputError
from prometheus_reward.rewards import BaseJudgeReward
from prometheus_train.internals import Batch
from prometheus_train.online.advantages import with_failures_last, without_unscored
from prometheus_train.online.rollouts import Rollout
from prometheus_train.online.trainer import OnlineTrainer
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)


@dataclass
class GRPOConfig(trl.GRPOConfig):
    rollouts_ahead: int = setting(
        0, "With 1, the policy samples the next rollout, and trains on the last while a served judge works on that."
    )

    def __post_init__(self) -> None:
        if self.rollouts_ahead not in (0, 1):
            raise InputError("`rollouts_ahead` must be 0 or 1.")
        super().__post_init__()


class GRPOTrainer(OnlineTrainer, trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`. Our `GRPOConfig` adds `rollouts_ahead`."""

    def with_advantages(self, batch: Batch, rollout: Rollout) -> Batch:
        return with_failures_last(self, without_unscored(self, batch, rollout), rollout)

    def check_algorithm(self, reward: BaseJudgeReward) -> None:
        if self.args.scale_rewards == "group":
            logger.warning("scale_rewards='group' blows a judge's noise up into preferences. Use 'batch'.")


class RLOOTrainer(OnlineTrainer, trl.RLOOTrainer):
    """Takes the arguments of `trl.RLOOTrainer`."""

    def with_advantages(self, batch: Batch, rollout: Rollout) -> Batch:
        """A row without a reward needs no mask here, since RLOO's loss is a multiple of its advantage, which is 0."""
        return with_failures_last(self, batch, rollout)

    def check_algorithm(self, reward: BaseJudgeReward) -> None:
        if self.args.beta and not reward.failure_penalty:
            raise InputError(
                "RLOO takes the KL from the reward, which favours an empty completion, since that has none. "
                "Set `beta` to 0, or `failure_penalty` to more than beta times the largest KL that you expect."
            )
