"""TRL's online trainers, made safe for a judge: checks before the first step, and a checkpoint if the judge fails."""

from prometheus_train.safeguards.failures import excess_of_failures
from prometheus_train.safeguards.preflight import will_evaluate
from prometheus_train.safeguards.trainers import Batch, GRPOTrainer, RLOOTrainer, Safeguards, loss_mask

__all__ = ["Batch", "GRPOTrainer", "RLOOTrainer", "Safeguards", "excess_of_failures", "loss_mask", "will_evaluate"]
