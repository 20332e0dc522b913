"""Training a policy on preference pairs with TRL's `DPOTrainer`."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, ModelConfig

from prometheus_reward import InputError
from prometheus_reward.engines import hub
from prometheus_train.placement import load_for_training
from prometheus_train.recipes import failures, run_folder, saved_model
from prometheus_train.recipes.arguments import Rows, model_options
from prometheus_train.recipes.dpo.memory import release_deepspeed, trainers_turn
from prometheus_train.recipes.dpo.pairs_trainer import PairsTrainer
from prometheus_train.recipes.saved_model import SavedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    model_args: ModelConfig
    args: DPOConfig
    max_failure_rate: float
    callback: TrainerCallback

    def run(self, pairs: Rows, heldout_pairs: Rows, policy: str, folder: Path, reference: str | None = None) -> None:
        """Train `policy` and save it in `folder`. Without a `reference`, the policy before training serves as one."""
        with trainers_turn(self.args) as args:
            args.output_dir = str(folder)
            args.max_length = None  # TRL would truncate long pairs; we leave them out.
            args.resume_from_checkpoint = self._named_checkpoint_for(folder)
            trainer = self._trainer(pairs, heldout_pairs, policy, reference, args)
            trainer.add_callback(self.callback)
            run_folder.train(trainer)
            saved_model.save(trainer, folder)
            release_deepspeed(trainer)

    def _trainer(
        self, pairs: Rows, heldout_pairs: Rows, policy: str, reference: str | None, args: DPOConfig
    ) -> PairsTrainer:
        options = model_options(replace(self.model_args, model_name_or_path=policy), args)
        if reference:
            trusted = SavedModel.of(reference, args).trust_remote_code
            loading = args.model_init_kwargs | {"trust_remote_code": trusted}
            with hub.loading(reference):
                options["ref_model"] = load_for_training(reference, args, **loading)
        with saved_model.building_trainer(policy):
            trainer = PairsTrainer(pairs, heldout_pairs, **options)

        context_length = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
        if max_length := self.args.max_length or context_length:
            trainer.train_dataset = self._without_long(trainer.train_dataset, max_length, "pairs")
            if heldout_pairs:
                trainer.eval_dataset = self._without_long(trainer.eval_dataset, max_length, "held-out pairs")
        return trainer

    def _without_long(self, pairs: Dataset, max_length: int, name: str) -> Dataset:
        def fits(pair: dict[str, Any]) -> bool:
            return len(pair["prompt_ids"]) + max(len(pair["chosen_ids"]), len(pair["rejected_ids"])) <= max_length

        kept = pairs.filter(fits)
        if len(kept) == 0:
            raise InputError(f"All {name} are longer than {max_length} tokens. Raise `max_length`.")
        errors = [f"over the `max_length` of {max_length} tokens" for _ in range(len(pairs) - len(kept))]
        failures.stop_if_too_many(errors, len(pairs), name, self.max_failure_rate)
        if errors:
            logger.warning(
                "%d of %d %s are over %d tokens and are left out.", len(errors), len(pairs), name, max_length
            )
        return kept

    def _named_checkpoint_for(self, folder: Path) -> str | None:
        """Return the checkpoint that the recipe names, unless this is a round and it lies in another's folder."""
        named = self.args.resume_from_checkpoint
        is_round = folder != Path(self.args.output_dir)
        if named and is_round and not Path(named).parent.samefile(folder):
            return None
        return named
