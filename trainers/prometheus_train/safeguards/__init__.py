"""TRL's online trainers, made safe for a judge: checks before the first step, and a checkpoint if the judge fails."""

from prometheus_train.safeguards.trainers import GRPOTrainer, RLOOTrainer, Safeguards

__all__ = ["GRPOTrainer", "RLOOTrainer", "Safeguards"]
