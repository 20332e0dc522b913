"""Training a policy on preference pairs with TRL's `DPOTrainer`."""

import copy
import logging
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import DPOConfig, ModelConfig
from trl.trainer.utils import create_model_from_path

from prometheus_reward import InputError
from prometheus_reward.engines import hub
from prometheus_train.recipes import run_folder, whole_model
from prometheus_train.recipes.arguments import Rows, model_options
from prometheus_train.recipes.dpo.memory import free_memory
from prometheus_train.recipes.dpo.tokens import PairsTrainer

logger = logging.getLogger(__name__)


def train_on_pairs(
    pairs: Rows, policy: str, folder: Path, model_args: ModelConfig, args: DPOConfig, reference: str | None = None
) -> None:
    """Train `policy` and save it in `folder`. Without a `reference`, the policy as it is now serves as one."""
    free_memory()
    trainer_args = copy.copy(args)
    trainer_args.output_dir = str(folder)
    trainer_args.max_length = None  # TRL would truncate long pairs; we leave them out.
    options = model_options(model_args, trainer_args) | {"model": policy}
    with hub.loading(policy):
        if reference:
            loading = trainer_args.model_init_kwargs | {"device_map": None}
            options["ref_model"] = create_model_from_path(reference, **loading)
        trainer = PairsTrainer(pairs, **options)

    context_length = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
    if max_length := args.max_length or context_length:
        trainer.train_dataset = _without_long_pairs(trainer.train_dataset, max_length)
    trainer.train(_checkpoint_to_resume(folder, args.resume_from_checkpoint))
    whole_model.save(trainer, folder)


def _without_long_pairs(pairs: Dataset, max_length: int) -> Dataset:
    def fits(pair: dict[str, Any]) -> bool:
        return len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) <= max_length

    kept = pairs.filter(fits)
    if len(kept) == 0:
        raise InputError(f"Every pair is longer than {max_length} tokens. Raise `max_length`.")
    if left_out := len(pairs) - len(kept):
        logger.warning("%d of %d pairs are over %d tokens and are left out.", left_out, len(pairs), max_length)
    return kept


def _checkpoint_to_resume(folder: Path, named: str | None) -> str | None:
    """A checkpoint that the recipe names counts only for the round in whose folder it lies."""
    if named and Path(named).parent.samefile(folder):
        return named
    return run_folder.last_checkpoint(folder)
