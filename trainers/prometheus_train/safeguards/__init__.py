"""TRL's online trainers, made safe for a judge, and kept busy while it works."""

from prometheus_train.safeguards.ahead import RolloutsAhead
from prometheus_train.safeguards.config import GRPOConfig
from prometheus_train.safeguards.failures import excess_of_failures
from prometheus_train.safeguards.placement import Placement, load_for_training
from prometheus_train.safeguards.precision import default_dtype
from prometheus_train.safeguards.preflight import check_enough_prompts, will_evaluate
from prometheus_train.safeguards.rollouts import Batch
from prometheus_train.safeguards.room import check_room_to_train
from prometheus_train.safeguards.trainers import GRPOTrainer, RLOOTrainer, Safeguards, loss_mask

__all__ = [
    "Batch",
    "GRPOConfig",
    "GRPOTrainer",
    "Placement",
    "RLOOTrainer",
    "RolloutsAhead",
    "Safeguards",
    "check_enough_prompts",
    "check_room_to_train",
    "default_dtype",
    "excess_of_failures",
    "load_for_training",
    "loss_mask",
    "will_evaluate",
]
