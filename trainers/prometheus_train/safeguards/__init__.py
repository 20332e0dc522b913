"""TRL's online trainers, made safe for a judge, and kept busy while it works."""

from prometheus_train.safeguards.ahead import RolloutsAhead
from prometheus_train.safeguards.config import GRPOConfig
from prometheus_train.safeguards.failures import excess_of_failures
from prometheus_train.safeguards.preflight import will_evaluate
from prometheus_train.safeguards.rollouts import Batch
from prometheus_train.safeguards.trainers import GRPOTrainer, RLOOTrainer, Safeguards, loss_mask

__all__ = [
    "Batch",
    "GRPOConfig",
    "GRPOTrainer",
    "RLOOTrainer",
    "RolloutsAhead",
    "Safeguards",
    "excess_of_failures",
    "loss_mask",
    "will_evaluate",
]
