"""PPO as a thin subclass of `GRPOTrainer`, which keeps its generation, PEFT, logging and checkpoints."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor

from prometheus_reward import InputError
from prometheus_train.internals import Batch, overridden
from prometheus_train.online import OnlineTrainer, Rollout, excess_of_failures, loss_mask, without_unscored
from prometheus_train.ppo import algorithm, value_head
from prometheus_train.ppo.config import PPOConfig
from prometheus_train.ppo.value_head import ValueHead


class PPOTrainer(OnlineTrainer, trl.GRPOTrainer):
    """Trains a policy with PPO. It takes the arguments of `trl.GRPOTrainer`, with a `PPOConfig` as `args`."""

    def __init__(self, model: Any, reward_funcs: Any = None, args: PPOConfig | None = None, *more: Any, **options: Any):
        if not isinstance(args, PPOConfig | None):
            raise InputError(f"PPOTrainer needs a PPOConfig, not a {type(args).__name__}.")
        super().__init__(model, reward_funcs, args or PPOConfig("ppo"), *more, **options)
        self.name_algorithm("PPO")
        if self.fsdp_version == 1:
            raise InputError("PPOTrainer runs under FSDP 2, not 1. Set `fsdp_version: 2`.")
        self.value_head = ValueHead(self.model)
        if self.use_vllm:
            self.hide_from_vllm(f"{value_head.NAME}.")

    # The algorithm

    def run_old_policy(self, rollout: Rollout) -> Batch:
        """Return each token's log-probability and the value before it.

        The values lack their offset, the first rollout's mean score, since that rollout may not be scored yet.
        """
        with self.value_head.recording() as recorded, overridden(self.value_head, offset=None):
            log_probs = self.policy_log_probs(rollout.rows, rollout.generated)
        return {"old_per_token_logps": log_probs, "old_values": torch.cat(recorded)[:, -log_probs.size(1) :]}

    def with_advantages(self, batch: Batch, rollout: Rollout) -> Batch:
        """Replace TRL's advantages within each group by PPO's for each token."""
        scores = (rollout.rewards * self.reward_weights.to(rollout.rewards.device)).nansum(1)
        scores = scores.masked_fill(~rollout.scored, torch.nan)
        old_values = batch["old_values"] + self._value_offset(scores)
        batch = without_unscored(self, batch, rollout)
        mask = loss_mask(batch).float()
        gamma, lam = self.args.gamma, self.args.lam

        log_probs = batch["old_per_token_logps"]
        reference_log_probs = batch.pop("ref_per_token_logps", log_probs)  # With beta 0, TRL has no reference.
        kl = (log_probs - reference_log_probs).masked_fill(mask == 0, 0)
        rewards = algorithm.token_rewards(self.own_share(scores).nan_to_num(), kl, mask, self.beta)
        excess = partial(self._excess, mask=mask, failed=rollout.failed)
        rewards = algorithm.cap_failures(rewards, old_values, mask, gamma, lam, excess)
        advantages, returns = algorithm.gae(rewards, old_values, mask, gamma, lam)
        if self.args.whiten_advantages:
            advantages = algorithm.whiten(advantages, mask, self._sum_over_ranks)

        self._record_mean("kl", kl, mask)
        self._record_mean("ppo/return", rewards.sum(1), mask.amax(1))
        explained = algorithm.explained_variance(old_values, returns, mask, self._sum_over_ranks)
        self.record_metric("ppo/explained_variance", explained)
        self.replace_logged_advantages(self.accelerator.gather(advantages.sum(1) / mask.sum(1).clamp(min=1)))
        return batch | {"advantages": advantages, "old_values": old_values, "returns": returns}

    def compute_loss(self, model: Any, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        """Return TRL's clipped policy loss on our advantages, plus the clipped value loss of the same forward pass."""
        length = inputs["completion_ids"].size(1)  # TRL trims its own tensors to each micro-batch, but not ours.
        inputs = inputs | {key: inputs[key][:, :length] for key in ("advantages", "old_values", "returns")}
        # TRL adds the KL to the loss, but PPO has it in the rewards already.
        with overridden(self, beta=0.0), self.value_head.recording() as recorded:
            policy_loss = super().compute_loss(model, inputs, *args, **kwargs)

        values = recorded[0][:, -length:]
        mask = loss_mask(inputs)
        losses = algorithm.value_losses(values, inputs["old_values"], inputs["returns"], self.args.cliprange_value)
        self._record_mean("ppo/value_loss", losses.detach(), mask.float())
        return policy_loss + self.args.vf_coef * (losses * mask).sum() / self._tokens_per_step(inputs)

    # Helpers of the algorithm

    def _value_offset(self, scores: Tensor) -> float:
        """Return the value head's offset, which the first training rollout sets to its mean score."""
        if self.value_head.offset is None and self.model.training:
            self.value_head.offset = scores.nanmean().nan_to_num().item()
        return self.value_head.offset or 0.0

    def _excess(self, returns: Tensor, mask: Tensor, failed: Tensor) -> Tensor:
        """Return what each failed completion must lose to come last on all ranks, since advantages span them all."""
        gather = self.accelerator.gather
        return self.own_share(excess_of_failures(gather(returns), failed, counted=gather(mask.any(1))))

    def _tokens_per_step(self, inputs: Batch) -> Tensor:
        """Return a rank's number of tokens in an average optimizer step, by which TRL divides the policy loss too."""
        tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        if self.model.training:
            tokens = tokens * self.current_gradient_accumulation_steps / self.args.steps_per_generation
        return tokens

    def _sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.accelerator.reduce(x, "sum")

    def _record_mean(self, name: str, values: Tensor, mask: Tensor) -> None:
        mean, _ = algorithm.moments(values, mask, self._sum_over_ranks)
        self.record_metric(name, mean)

    # The value head inside TRL's trainer

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Create the optimizer, with the value head in a parameter group that has its own learning rate."""
        if self.optimizer is not None:
            return self.optimizer
        optimizer = super().create_optimizer(*args, **kwargs)
        head = set(self.value_head.parameters())
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in head]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        optimizer.add_param_group(
            {"params": list(self.value_head.parameters()), "lr": self.args.value_learning_rate, "weight_decay": 0.0}
        )
        return self.optimizer

    def save_extra_state(self, checkpoint: str) -> None:
        super().save_extra_state(checkpoint)
        with self.gathered(list(self.value_head.parameters())):
            self.value_head.save(Path(checkpoint), write=self.args.should_save)

    def load_extra_state(self, checkpoint: str) -> None:
        super().load_extra_state(checkpoint)
        self.value_head.load(Path(checkpoint), weights=not self.is_deepspeed_enabled)  # DeepSpeed restores them itself.
