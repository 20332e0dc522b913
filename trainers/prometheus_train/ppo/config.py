"""PPO's settings: those of `GRPOConfig`, with PPO's own defaults and its value function."""

import logging
from dataclasses import dataclass

from prometheus_reward import InputError
from prometheus_train.online import GRPOConfig
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)


@dataclass
class PPOConfig(GRPOConfig):
    num_generations: int = setting(1, "Completions for each prompt. The value function needs no group.")
    num_iterations: int = setting(2, "PPO epochs: passes over each rollout.")
    beta: float = setting(0.01, "Weight of the per-token KL from the starting policy, set for rewards from 0 to 1.")
    gamma: float = setting(1.0, "Discount for each token.")
    lam: float = setting(
        1.0,
        "GAE's lambda. The judge's reward comes at the last token, and at 0.95 only 0.6%% of it would reach 100 "
        "tokens back.",
    )
    whiten_advantages: bool = setting(True, "Give each rollout's advantages mean 0 and variance 1, over all ranks.")
    cliprange_value: float = setting(0.2, "How far a value may move from the rollout's before its loss is clipped.")
    vf_coef: float = setting(0.5, "Weight of the value loss.")
    value_learning_rate: float = setting(3e-3, "Learning rate of the value head, which starts from zero.")
    disable_dropout: bool = setting(True, "Dropout would move the probability ratio without any update.")
    ddp_find_unused_parameters: bool | None = setting(False, "Every trained parameter is used in every step.")

    def __post_init__(self) -> None:
        if self.num_generations < 1 or not (0 <= self.gamma <= 1 and 0 <= self.lam <= 1):
            raise InputError("`num_generations` must be at least 1, and `gamma` and `lam` between 0 and 1.")
        if self.loss_type != "dapo" or self.sync_ref_model or self.multi_objective_aggregation != "sum_then_normalize":
            raise InputError(
                "`loss_type`, `sync_ref_model` and `multi_objective_aggregation` are GRPO's. Leave them out."
            )
        if self.beta and not self.use_vllm and (self.top_k or self.top_p < 1 or self.min_p):
            logger.warning("With top_k, top_p or min_p the KL estimate is biased, and a policy can drive it below 0.")
        generations = self.num_generations
        if generations == 1:
            self.num_generations = _GroupOfOne(1)
        super().__post_init__()
        self.num_generations = generations
        if self.steps_per_generation % self.gradient_accumulation_steps:
            raise InputError(
                "A rollout must fill whole optimizer steps: make `steps_per_generation` a multiple of "
                "`gradient_accumulation_steps`."
            )


class _GroupOfOne(int):
    """`GRPOConfig` refuses `num_generations < 2`, but PPO needs no group. This 1 gets past that check alone."""

    def __lt__(self, other: int) -> bool:
        return False
