"""PPO as a thin subclass of `GRPOTrainer`, which keeps its generation, PEFT, logging and checkpoints."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from prometheus_reward import InputError
from prometheus_reward.rewards import FAILURE_COLUMN
from prometheus_train.ppo import algorithm, value_head
from prometheus_train.ppo.config import PPOConfig
from prometheus_train.ppo.value_head import ValueHead
from prometheus_train.safeguards import GRPOTrainer

Batch = dict[str, Any]


class PPOTrainer(GRPOTrainer):
    """Takes the arguments of `trl.GRPOTrainer`, with a `PPOConfig`."""

    _tag_names = ["trl", "ppo"]  # noqa: RUF012
    _name = "PPO"
    beta: float
    _paper: dict[str, str] = {}  # noqa: RUF012

    def __init__(self, model: Any, reward_funcs: Any = None, args: PPOConfig | None = None, *more: Any, **options: Any):
        if not isinstance(args, PPOConfig | None):
            raise InputError(f"PPOTrainer needs a PPOConfig, not a {type(args).__name__}.")
        super().__init__(model, reward_funcs, args or PPOConfig("ppo"), *more, **options)
        if self._dist.fsdp_version == 1:
            raise InputError("PPOTrainer runs under FSDP 2, not 1. Set `fsdp_version: 2`.")
        self.value_head = ValueHead(self.model)
        if self.use_vllm:
            weights = self.vllm_generation._iter_model_params
            self.vllm_generation._iter_model_params = lambda: (
                (name, weight) for name, weight in weights() if not name.startswith(f"{value_head.NAME}.")
            )

    # The algorithm

    def _generate_and_score_completions(self, inputs: list[Batch]) -> Batch:
        """A rollout: TRL samples and scores it, and we replace its group advantages with PPO's."""
        with self.value_head.recording() as values, torch.no_grad():
            rollout = super()._generate_and_score_completions(inputs)
            # TRL runs the policy first, then the reference; for a single update it leaves the policy's pass out.
            if "old_per_token_logps" not in rollout:
                values.clear()
                rollout["old_per_token_logps"] = self._policy_log_probs(rollout)
        log_probs = rollout["old_per_token_logps"]
        old_values = torch.cat(values)[: len(log_probs), -log_probs.size(1) :]
        if self.value_head.offset is None and self.model.training:
            self.value_head.offset = self.accelerator.gather(self._scores).nanmean().nan_to_num().item()
            old_values = old_values + self.value_head.offset

        # A row that no function could score trains nothing.
        rollout["completion_mask"] = rollout["completion_mask"] * ~self._scores.isnan()[:, None]
        mask = _loss_mask(rollout).float()
        rollout["num_items_in_batch"] = self._total(mask.sum())

        kl = (log_probs - rollout.pop("ref_per_token_logps", log_probs)).masked_fill(mask == 0, 0)
        rewards = algorithm.token_rewards(self._scores.nan_to_num(), kl, mask, self.beta)
        honest = rewards.sum(1).masked_fill(self._failed | ~mask.any(1), torch.inf)
        rewards = algorithm.cap_failures(rewards, mask, self._failed, self.accelerator.gather(honest).min())
        advantages, returns = algorithm.gae(rewards, old_values, mask, self.args.gamma, self.args.lam)
        if self.args.whiten_advantages:
            advantages = algorithm.whiten(advantages, mask, self._total)

        self._record("kl", algorithm.moments(kl, mask, self._total)[0])
        self._record("ppo/return", algorithm.moments(rewards.sum(1), mask.amax(1), self._total)[0])
        self._record("ppo/explained_variance", algorithm.explained_variance(old_values, returns, mask, self._total))
        self._log_advantages((advantages * mask).sum(1) / mask.sum(1).clamp(min=1))
        return rollout | {"advantages": advantages, "old_values": old_values, "returns": returns}

    def _compute_loss(self, model: Any, inputs: Batch) -> Tensor:
        """TRL's clipped policy loss on our advantages, plus the clipped value loss from the same forward pass."""
        length = inputs["completion_ids"].size(1)  # TRL trims its own tensors to each micro-batch, but not ours.
        inputs = inputs | {key: inputs[key][:, :length] for key in ("advantages", "old_values", "returns")}
        beta, self.beta = self.beta, 0.0  # The KL is in the reward already.
        try:
            with self.value_head.recording() as values:
                policy_loss = super()._compute_loss(model, inputs)
        finally:
            self.beta = beta

        mask = _loss_mask(inputs)
        losses = algorithm.value_losses(
            values[0][:, -length:], inputs["old_values"], inputs["returns"], self.args.cliprange_value
        )
        self._record("ppo/value_loss", algorithm.moments(losses.detach(), mask.float(), self._total)[0])
        # As for the policy loss: the tokens that one rank has in an average optimizer step.
        tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        if self.model.training:
            tokens = tokens * self.current_gradient_accumulation_steps / self.args.steps_per_generation
        return policy_loss + self.args.vf_coef * (losses * mask).sum() / tokens

    def _calculate_rewards(self, inputs: list[Batch], *more: Any) -> Tensor:
        everyones = super()._calculate_rewards(inputs, *more)
        own = everyones.unflatten(0, (-1, len(inputs)))[self.accelerator.process_index]
        scores = (own * self.reward_weights.to(own.device)).nansum(1)
        self._scores = scores.masked_fill(own.isnan().all(1), torch.nan)
        failures = [values for name, values in self._pending_extra_logs.items() if name.endswith(f"/{FAILURE_COLUMN}")]
        self._failed = own.new_tensor([any(each[i] for each in failures) for i in range(len(own))], dtype=torch.bool)
        return everyones

    def _generate(self, prompts: list[Any]) -> Any:
        with self.value_head.recording(active=False):
            return super()._generate(prompts)

    def _policy_log_probs(self, rollout: Batch) -> Tensor:
        args = self.args
        return self._get_per_token_logps_and_entropies(
            self.model,
            torch.cat([rollout["prompt_ids"], rollout["completion_ids"]], dim=1),
            torch.cat([rollout["prompt_mask"], rollout["completion_mask"]], dim=1),
            rollout["completion_ids"].size(1),
            batch_size=args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size,
            images=rollout.get("images"),
            sampling_mask=rollout.get("sampling_mask"),
        )[0]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """The head gets a learning rate of its own."""
        if self.optimizer is None:
            optimizer, head = super().create_optimizer(*args, **kwargs), set(self.value_head.parameters())
            for group in optimizer.param_groups:
                group["params"] = [parameter for parameter in group["params"] if parameter not in head]
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
            optimizer.add_param_group(
                {"params": list(self.value_head.parameters()), "lr": self.args.value_learning_rate, "weight_decay": 0.0}
            )
        return self.optimizer

    # Logging

    def _total(self, x: Tensor) -> Tensor:
        return self.accelerator.reduce(x, "sum")

    def _record(self, name: str, value: Tensor) -> None:
        self._metrics["train" if self.model.training else "eval"][name].append(value.item())

    def _log_advantages(self, own: Tensor) -> None:
        """In the table of completions, PPO's mean advantages take the place of the group's."""
        logged, everyones = self._logs["advantages"], self.accelerator.gather(own).tolist()
        for back in range(1, min(len(logged), len(everyones)) + 1):
            logged[-back] = everyones[-back]

    # Checkpoints

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder = Path(output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        super()._save_optimizer_and_scheduler(output_dir)
        self.value_head.save(folder, write=self.args.should_save)
        # A checkpoint between a rollout's updates needs the rollout, which the policy of that moment can't resample.
        unfinished = self._step % (self.args.steps_per_generation * self.num_iterations)
        torch.save([self._step, self._buffered_inputs if unfinished else []], folder / self._rollout_file)
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        self.value_head.load(Path(checkpoint), weights=not self.is_deepspeed_enabled)  # DeepSpeed restores them itself.
        if (path := Path(checkpoint) / self._rollout_file).exists():
            self._step, batches = torch.load(path, "cpu", weights_only=True)
            self._buffered_inputs = send_to_device(batches, self.accelerator.device)

    @property
    def _rollout_file(self) -> str:
        """With other ranks or batches the name differs, and the resumed run samples a new rollout."""
        args = self.args
        shape = f"{args.per_device_train_batch_size}x{args.steps_per_generation}x{self.num_iterations}"
        return f"rollout-{shape}-rank-{args.process_index}-of-{args.world_size}.pt"


def _loss_mask(batch: Batch) -> Tensor:
    return batch["completion_mask"] * batch.get("tool_mask", 1)
