"""The commands that train a policy, and what all training commands share: keys, run folders and saved models."""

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
from prometheus_train.recipes.saved_model import SavedModel
