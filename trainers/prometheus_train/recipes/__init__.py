"""What the training commands do, and the parts that they share: keys, run folders and held-out results."""

from prometheus_train.recipes import failures, run_folder, saved_model
from prometheus_train.recipes.arguments import (
    RANKS_APART,
    DataArguments,
    JudgeArguments,
    RecipeData,
    check_something_to_evaluate,
    model_options,
    parse,
)
from prometheus_train.recipes.saved_model import SavedModel, building_trainer, check_loading_options

__all__ = [
    "RANKS_APART",
    "DataArguments",
    "JudgeArguments",
    "RecipeData",
    "SavedModel",
    "building_trainer",
    "check_loading_options",
    "check_something_to_evaluate",
    "failures",
    "model_options",
    "parse",
    "run_folder",
    "saved_model",
]
