"""The safeguards as a mixin for TRL's online trainers, and GRPO and RLOO with it."""

import itertools
import logging
from collections.abc import Sized
from typing import Any

import torch
import trl
from torch import Tensor

from prometheus_reward import InputError, JudgeError
from prometheus_reward.errors import SettingNeeded
from prometheus_reward.rewards import BaseJudgeReward, Rollout
from prometheus_train.safeguards import preflight
from prometheus_train.safeguards.ahead import RolloutsAhead
from prometheus_train.safeguards.checkpoints import Checkpoints
from prometheus_train.safeguards.failures import cap_group_advantages
from prometheus_train.safeguards.head_starts import HeadStarts
from prometheus_train.safeguards.placement import Placement
from prometheus_train.safeguards.rollouts import Batch, Row
from prometheus_train.safeguards.vllm_weights import VLLMWeights
from prometheus_train.schedule import ScheduleCallback

logger = logging.getLogger(__name__)


class Safeguards(Placement, Checkpoints, HeadStarts, VLLMWeights):
    """Checks judge rewards before the first step, heeds what they report, and saves a checkpoint if the judge fails."""

    _failed: Tensor
    """For each completion of the last rollout, on all ranks: whether a judge reward failed it."""
    _scored: Tensor
    """Likewise, whether it has a reward to train on."""

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_before_first_step()
        self.remove_callback(ScheduleCallback)  # An earlier call may have added it.
        self.add_callback(ScheduleCallback)
        try:
            return super().train(*args, **kwargs)  # type: ignore[misc]
        except (JudgeError, SettingNeeded):
            if self.state.global_step > 0:
                self._save_last_step()
            raise

    def _check_before_first_step(self: Any) -> None:
        if isinstance(self.train_dataset, Sized):
            preflight.check_enough_prompts(len(self.train_dataset), self.args)
        rows = preflight.sample_of(self.train_dataset)
        eval_rows = preflight.samples_of_eval(self.eval_dataset) if preflight.will_evaluate(self.args) else {}
        preflight.warn_of_unseen_columns([*rows, *itertools.chain(*eval_rows.values())])
        rows = self._with_tools_shown(rows)
        eval_rows = {name: self._with_tools_shown(its_rows) for name, its_rows in eval_rows.items()}
        for reward in self.reward_funcs:
            if isinstance(reward, BaseJudgeReward):
                self._check_algorithm(reward)
                preflight.check_reward(reward, rows, eval_rows, self.args)

    def _with_tools_shown(self, rows: list[Row]) -> list[Row]:
        return [{**row, "tools": self.shown_to_policy(row).tools} for row in rows]

    def _check_algorithm(self, reward: BaseJudgeReward) -> None:
        """For an algorithm to refuse, or warn of, those of its settings that go badly with a judge's rewards."""

    def _calculate_rewards(
        self: Any, inputs: list[Any], prompts: list[Any], completions: list[Any], ids: Any
    ) -> Tensor:
        """TRL's rewards, [completions of all ranks, reward functions], with none at all for an unjudged row."""
        rollout = Rollout(prompts, self._sampled, self._head_starts or {}, self.model.training)
        with rollout.opened():
            rewards = super()._calculate_rewards(inputs, rollout.prompts, rollout.completions, ids)  # type: ignore[misc]
        if rollout.needs_groups:  # A wrapped reward shows itself only now, which is still before the first update.
            preflight.check_group_sizes(self.args)

        # Beside another function's reward TRL would count a missing one as 0.
        unjudged = self.accelerator.gather(torch.tensor(rollout.unjudged, device=rewards.device))
        rewards = rewards.masked_fill(unjudged[:, None], torch.nan)
        self._failed = self.accelerator.gather(torch.tensor(rollout.failed, device=rewards.device))
        self._scored = ~rewards.isnan().all(1)
        return rewards

    def _own(self: Any, of_all_ranks: Tensor) -> Tensor:
        return of_all_ranks.chunk(self.accelerator.num_processes)[self.accelerator.process_index]

    def _mask_unscored(self: Any, batch: Batch) -> None:
        """Takes rows without a reward out of GRPO's loss, whose KL and entropy terms need no advantage."""
        batch["completion_mask"] = batch["completion_mask"] * self._own(self._scored)[:, None]
        batch["num_items_in_batch"] = self.accelerator.reduce(loss_mask(batch).sum(), "sum")

    def _cap_failures_in_groups(self: Any, batch: Batch) -> None:
        """In the advantages, since they hold all that TRL weighs, clips, normalizes or subtracts."""
        size = self.num_generations if self.model.training else self.num_generations_eval
        advantages = self.accelerator.gather(batch["advantages"])
        groups = [each.view(-1, size) for each in (advantages, self._failed, self._scored)]
        advantages = cap_group_advantages(*groups).flatten()
        batch["advantages"] = self._own(advantages)
        self._log_advantages(advantages)

    def _log_advantages(self: Any, of_all_ranks: Tensor) -> None:
        """In the table of completions, replace the advantages that TRL has just logged."""
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(of_all_ranks))):
            logged.pop()
        logged.extend(of_all_ranks.tolist())


def loss_mask(batch: Batch) -> Tensor:
    """1 on the tokens that the policy chose: not on padding or on a tool's result."""
    return batch["completion_mask"] * batch.get("tool_mask", 1)


class GRPOTrainer(Safeguards, RolloutsAhead, trl.GRPOTrainer):
    """`trl.GRPOTrainer` with the safeguards. Our `GRPOConfig` adds `rollouts_ahead`."""

    def _generate_and_score_completions(self, inputs: list[Any]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        self._mask_unscored(batch)
        self._cap_failures_in_groups(batch)
        return batch

    def _check_algorithm(self, reward: BaseJudgeReward) -> None:
        if self.args.scale_rewards == "group":
            logger.warning("scale_rewards='group' blows a judge's noise up into preferences. Use 'batch'.")


class RLOOTrainer(Safeguards, trl.RLOOTrainer):
    """`trl.RLOOTrainer` with the safeguards."""

    def _generate_and_score_completions(self, inputs: list[Any]) -> Batch:
        """A row without a reward needs no mask here: RLOO's loss is a multiple of its advantage, which is 0."""
        batch = super()._generate_and_score_completions(inputs)
        self._cap_failures_in_groups(batch)
        return batch

    def _check_algorithm(self, reward: BaseJudgeReward) -> None:
        if self.args.beta and not reward.failure_penalty:
            raise InputError(
                "RLOO takes the KL from the reward, which favours an empty completion, since that has none. "
                "Set `beta` to 0, or `failure_penalty` to more than beta times the largest KL that you expect."
            )
