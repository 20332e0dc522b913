"""`prometheus-train distill`: a student that gives a careful judge's distributions in one pass."""

from prometheus_train.judge_training.distill.distillation import main

__all__ = ["main"]
