"""`prometheus-train distill`: train a student to give a slower judge's label probabilities in one forward pass."""

from prometheus_train.judge_training.distill.distillation import main
