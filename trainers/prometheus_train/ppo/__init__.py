"""PPO, built on TRL's `GRPOTrainer`."""

from prometheus_train.ppo.config import PPOConfig
from prometheus_train.ppo.ppo_trainer import PPOTrainer
