"""`prometheus-train synthesize`: write a Feedback Collection and a Preference Collection from seed rubrics."""

from prometheus_train.judge_training.synthesize.synthesis import main
