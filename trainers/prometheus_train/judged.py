"""TRL's online trainers with two safeguards: checks before the first step, and a checkpoint if the judge fails."""

import logging
from typing import Any

import trl

from prometheus_reward.adapter import BaseJudgeReward
from prometheus_reward.errors import JudgeError
from prometheus_train.preflight import check_reward

logger = logging.getLogger(__name__)


class Safeguards:
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        for reward in self.reward_funcs:
            if isinstance(reward, BaseJudgeReward):
                check_reward(reward, self.train_dataset, self.args)
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        except JudgeError:
            # `JudgeReward` raises on all ranks at once and before the step, so all can save the last good weights.
            if self.state.global_step:
                self._save_checkpoint(self.model, trial=None)
                self.accelerator.wait_for_everyone()
                logger.warning(
                    "Saved checkpoint-%d in %s to resume from.", self.state.global_step, self.args.output_dir
                )
            raise


class GRPOTrainer(Safeguards, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the safeguards."""


class RLOOTrainer(Safeguards, trl.RLOOTrainer):
    """`trl.RLOOTrainer` with the safeguards."""
