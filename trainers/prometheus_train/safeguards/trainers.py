"""TRL's online trainers with two safeguards: checks before the first step, and a checkpoint if the judge fails."""

import logging
from pathlib import Path
from typing import Any

import torch
import trl

from prometheus_reward import JudgeError
from prometheus_reward.rewards import BaseJudgeReward
from prometheus_reward.runtime import Ranks
from prometheus_train.safeguards.preflight import check_reward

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
            checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
            if self.state.global_step and not Ranks().gather([(checkpoint / "trainer_state.json").exists()])[0]:
                self._save_checkpoint(self.model, trial=None)
                self.accelerator.wait_for_everyone()
            if self.state.global_step:
                logger.warning("The run can resume from %s.", checkpoint)
            raise

    def _generate_and_score_completions(self: Any, inputs: list[Any]) -> Any:
        """A failed rollout gives its random numbers back, so that the resumed run samples the same one."""
        device = self.accelerator.device
        generators = [torch, *([torch.cuda] if device.type == "cuda" else [])]
        states = [each.get_rng_state() for each in generators]
        try:
            return super()._generate_and_score_completions(inputs)  # type: ignore[misc]
        except JudgeError:
            for each, state in zip(generators, states, strict=True):
                each.set_rng_state(state)
            raise


class GRPOTrainer(Safeguards, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the safeguards."""


class RLOOTrainer(Safeguards, trl.RLOOTrainer):
    """`trl.RLOOTrainer` with the safeguards."""
