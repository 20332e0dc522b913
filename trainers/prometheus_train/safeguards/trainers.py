"""The safeguards as a mixin for TRL's online trainers, and GRPO and RLOO with it."""

import logging
from pathlib import Path
from typing import Any

import torch
import trl

from prometheus_reward import InputError, JudgeError
from prometheus_reward.rewards import BaseJudgeReward
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.safeguards.preflight import check_reward, sample_of, warn_of_unseen_columns
from prometheus_train.safeguards.rollouts import Rollouts

logger = logging.getLogger(__name__)


class Safeguards(Rollouts):
    """Checks each judge reward before the first step, and saves a checkpoint if the judge fails."""

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        rows = sample_of(self.train_dataset)
        warn_of_unseen_columns(rows)
        rows = [{**row, "tools": self.shown_to_policy(row).tools} for row in rows]
        for reward in self.reward_funcs:
            if isinstance(reward, BaseJudgeReward):
                self._check_algorithm(reward)
                check_reward(reward, rows, self.args)
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        except JudgeError:
            if self.state.global_step > 0:
                self._save_last_step()
            raise

    def _check_algorithm(self, reward: BaseJudgeReward) -> None:
        """For an algorithm to refuse, or warn of, those of its settings that go badly with a judge's rewards."""

    def _save_last_step(self: Any) -> None:
        """`JudgeReward` raises on all ranks at once and before the update, so all can save the last good weights."""
        checkpoint = Path(self.args.output_dir) / f"checkpoint-{self.state.global_step}"
        if not on_rank_zero((checkpoint / "trainer_state.json").exists):
            self._save_checkpoint(self.model, trial=None)
            self.accelerator.wait_for_everyone()
        logger.warning("The run can resume from %s.", checkpoint)

    def _generate_and_score_completions(self: Any, inputs: list[Any]) -> Any:
        """If the judge fails, restore the RNG state, so that a resumed run samples the same rollout."""
        on_cuda = self.accelerator.device.type == "cuda"
        cpu_state = torch.get_rng_state()
        cuda_state = torch.cuda.get_rng_state() if on_cuda else None
        try:
            return super()._generate_and_score_completions(inputs)
        except JudgeError:
            torch.set_rng_state(cpu_state)
            if cuda_state is not None:
                torch.cuda.set_rng_state(cuda_state)
            raise


class GRPOTrainer(Safeguards, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the safeguards."""

    def _check_algorithm(self, reward: BaseJudgeReward) -> None:
        if self.args.scale_rewards == "group":
            logger.warning("scale_rewards='group' blows a judge's noise up into preferences. Use 'batch'.")


class RLOOTrainer(Safeguards, trl.RLOOTrainer):
    """`trl.RLOOTrainer` with the safeguards."""

    def _check_algorithm(self, reward: BaseJudgeReward) -> None:
        if self.args.beta and not reward.failure_penalty:
            raise InputError(
                "RLOO takes the KL from the reward, so an empty completion, which has none, could beat an honest one. "
                "Set `beta` to 0, or `failure_penalty` to more than beta times the largest KL that you expect."
            )
