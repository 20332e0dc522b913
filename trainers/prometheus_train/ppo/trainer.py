"""PPO as a thin subclass of `GRPOTrainer`, which keeps its generation, PEFT, logging and checkpoints."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import trl
from torch import Tensor

from prometheus_reward import InputError
from prometheus_train.overridden import overridden
from prometheus_train.ppo import algorithm, value_head
from prometheus_train.ppo.config import PPOConfig
from prometheus_train.ppo.value_head import ValueHead
from prometheus_train.safeguards import Batch, RolloutsAhead, Safeguards, excess_of_failures, loss_mask


class PPOTrainer(Safeguards, RolloutsAhead, trl.GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, with a `PPOConfig`."""

    _tag_names = ["trl", "ppo"]  # noqa: RUF012
    _name = "PPO"
    _paper: dict[str, str] = {}  # noqa: RUF012
    beta: float

    def __init__(self, model: Any, reward_funcs: Any = None, args: PPOConfig | None = None, *more: Any, **options: Any):
        if not isinstance(args, PPOConfig | None):
            raise InputError(f"PPOTrainer needs a PPOConfig, not a {type(args).__name__}.")
        super().__init__(model, reward_funcs, args or PPOConfig("ppo"), *more, **options)
        if self._dist.fsdp_version == 1:
            raise InputError("PPOTrainer runs under FSDP 2, not 1. Set `fsdp_version: 2`.")
        self.value_head = ValueHead(self.model)
        if self.use_vllm:
            self._hide_value_head_from_vllm()

    # The algorithm

    def _generate_and_score_completions(self, inputs: list[Batch]) -> Batch:
        """A rollout: TRL samples and scores it, and we replace its group advantages with PPO's."""
        rollout = super()._generate_and_score_completions(inputs)
        old_values = rollout["old_values"] + self._value_offset()
        self._mask_unscored(rollout)
        mask = loss_mask(rollout).float()
        gamma, lam = self.args.gamma, self.args.lam

        log_probs = rollout["old_per_token_logps"]
        reference_log_probs = rollout.pop("ref_per_token_logps", log_probs)  # With beta 0, TRL has no reference.
        kl = (log_probs - reference_log_probs).masked_fill(mask == 0, 0)
        rewards = algorithm.token_rewards(self._scores.nan_to_num(), kl, mask, self.beta)
        rewards = algorithm.cap_failures(rewards, old_values, mask, gamma, lam, partial(self._excess, mask=mask))
        advantages, returns = algorithm.gae(rewards, old_values, mask, gamma, lam)
        if self.args.whiten_advantages:
            advantages = algorithm.whiten(advantages, mask, self._total)

        self._record_mean("kl", kl, mask)
        self._record_mean("ppo/return", rewards.sum(1), mask.amax(1))
        self._record("ppo/explained_variance", algorithm.explained_variance(old_values, returns, mask, self._total))
        self._log_advantages(self.accelerator.gather(advantages.sum(1) / mask.sum(1).clamp(min=1)))
        return rollout | {"advantages": advantages, "old_values": old_values, "returns": returns}

    def _compute_loss(self, model: Any, inputs: Batch) -> Tensor:
        """TRL's clipped policy loss on our advantages, plus the clipped value loss from the same forward pass."""
        length = inputs["completion_ids"].size(1)  # TRL trims its own tensors to each micro-batch, but not ours.
        inputs = inputs | {key: inputs[key][:, :length] for key in ("advantages", "old_values", "returns")}
        # TRL adds the KL to the loss, but PPO has it in the rewards already.
        with overridden(self, beta=0.0), self.value_head.recording() as recorded:
            policy_loss = super()._compute_loss(model, inputs)

        values = recorded[0][:, -length:]
        mask = loss_mask(inputs)
        losses = algorithm.value_losses(values, inputs["old_values"], inputs["returns"], self.args.cliprange_value)
        self._record_mean("ppo/value_loss", losses.detach(), mask.float())
        return policy_loss + self.args.vf_coef * (losses * mask).sum() / self._tokens_per_step(inputs)

    # Its steps

    def _needs_old_policy(self) -> bool:
        return True

    def _run_old_policy(self, *args: Any, **kwargs: Any) -> Batch:
        """Also gives the value before each completion token, without the offset, which may not be known yet."""
        with self.value_head.recording() as recorded, overridden(self.value_head, offset=None):
            outputs = super()._run_old_policy(*args, **kwargs)
        length = outputs["old_per_token_logps"].size(1)
        return outputs | {"old_values": torch.cat(recorded)[:, -length:]}

    def _value_offset(self) -> float:
        """The first rollout of training sets it to its mean score."""
        if self.value_head.offset is None and self.model.training:
            self.value_head.offset = self.accelerator.gather(self._scores).nanmean().nan_to_num().item()
        return self.value_head.offset or 0.0

    def _calculate_rewards(self, *args: Any) -> Tensor:
        """Keeps the `_scores` of this rank's completions, NaN where there is none."""
        rewards = super()._calculate_rewards(*args)
        scores = (rewards * self.reward_weights.to(rewards.device)).nansum(1)
        self._scores = self._own(scores.masked_fill(~self._scored, torch.nan))
        return rewards

    def _excess(self, returns: Tensor, mask: Tensor) -> Tensor:
        """Failures are held against the completions of all ranks, since advantages are compared across them."""
        gather = self.accelerator.gather
        return self._own(excess_of_failures(gather(returns), self._failed, counted=gather(mask.any(1))))

    def _tokens_per_step(self, inputs: Batch) -> Tensor:
        """The tokens that one rank has in an average optimizer step, by which TRL divides the policy loss too."""
        tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        if self.model.training:
            tokens = tokens * self.current_gradient_accumulation_steps / self.args.steps_per_generation
        return tokens

    def _total(self, x: Tensor) -> Tensor:
        """The sum over all ranks."""
        return self.accelerator.reduce(x, "sum")

    # The value head inside TRL's trainer

    def _hide_value_head_from_vllm(self) -> None:
        all_weights = self.vllm_generation._iter_model_params

        def policy_weights() -> Iterator[tuple[str, Tensor]]:
            return ((name, weight) for name, weight in all_weights() if not name.startswith(f"{value_head.NAME}."))

        self.vllm_generation._iter_model_params = policy_weights

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Moves the head into a parameter group of its own, for its own learning rate."""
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

    # Logging

    def _record(self, name: str, value: Tensor) -> None:
        self._metrics["train" if self.model.training else "eval"][name].append(value.item())

    def _record_mean(self, name: str, values: Tensor, mask: Tensor) -> None:
        mean, _ = algorithm.moments(values, mask, self._total)
        self._record(name, mean)

    # Checkpoints

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        with self._dist.gather_params(list(self.value_head.parameters())):  # Under ZeRO-3 they are empty otherwise.
            self.value_head.save(Path(output_dir), write=self.args.should_save)
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            # DeepSpeed restores the weights itself.
            self.value_head.load(Path(checkpoint), weights=not self.is_deepspeed_enabled)
