"""What the training commands do, and the parts that they share: keys, run folders and held-out results."""

from prometheus_train.recipes import run_folder, whole_model
from prometheus_train.recipes.arguments import (
    RANKS_APART,
    Data,
    DataArguments,
    JudgeArguments,
    model_options,
    parse,
    within_context,
)

__all__ = [
    "RANKS_APART",
    "Data",
    "DataArguments",
    "JudgeArguments",
    "model_options",
    "parse",
    "run_folder",
    "whole_model",
    "within_context",
]
