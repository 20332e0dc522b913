"""`prometheus-train dpo`: from a file of pairs, or from prompts in rounds of sampling, judging and training."""

from prometheus_train.recipes.dpo.dpo_run import main
