"""`prometheus-train synthesize`: a Feedback Collection and a Preference Collection from seed rubrics."""

from prometheus_train.evaluator.synthesize.command import main

__all__ = ["main"]
