"""TRL's settings for GRPO, and ours."""

from dataclasses import dataclass

import trl

from prometheus_reward import InputError
from prometheus_train.setting import setting


@dataclass
class GRPOConfig(trl.GRPOConfig):
    rollouts_ahead: int = setting(
        0, "With 1, the policy samples the next rollout, and trains on the last while a served judge works on that."
    )

    def __post_init__(self) -> None:
        if self.rollouts_ahead not in (0, 1):
            raise InputError("`rollouts_ahead` must be 0 or 1.")
        super().__post_init__()
