"""The online trainers: their common sequence for each rollout, and GRPO and RLOO. `ppo/` builds on them."""

from prometheus_train.online.advantages import excess_of_failures, loss_mask, without_unscored
from prometheus_train.online.grpo_and_rloo import GRPOConfig, GRPOTrainer, RLOOTrainer
from prometheus_train.online.preflight import check_enough_prompts, will_evaluate
from prometheus_train.online.rollouts import Rollout, shown_to_policy
from prometheus_train.online.trainer import OnlineTrainer
