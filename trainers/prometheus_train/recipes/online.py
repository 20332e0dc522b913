"""`prometheus-train ppo`, `grpo` and `rloo`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import GRPOConfig, ModelConfig, RLOOConfig

from prometheus_reward import InputError, JudgeReward
from prometheus_reward.engines import hub
from prometheus_reward.judging import connect
from prometheus_train.ppo.config import PPOConfig
from prometheus_train.ppo.trainer import PPOTrainer
from prometheus_train.recipes import heldout, run_folder
from prometheus_train.recipes.arguments import DataArguments, JudgeArguments, as_dataset, model_options, parse
from prometheus_train.safeguards import GRPOTrainer, RLOOTrainer
from prometheus_train.setting import setting

# Each with the defaults that a judge's rewards call for; `check_reward` gives the reasons.
_ALGORITHMS: dict[str, tuple[Any, type, dict[str, Any]]] = {
    "ppo": (PPOTrainer, PPOConfig, {}),
    "grpo": (GRPOTrainer, GRPOConfig, {"scale_rewards": "batch"}),
    "rloo": (RLOOTrainer, RLOOConfig, {"beta": 0.0}),
}


@dataclass
class RewardArguments:
    rubrics: str | None = setting(None, 'Several rubrics with weights, as {"helpfulness": 0.7, "harmlessness": 0.3}.')
    method: str = setting("absolute", "absolute or pairwise.")
    baseline_column: str | None = setting(None, "The column with the completion to beat, for pairwise rewards.")
    length_penalty: float = setting(0.0, "What a completion of max_completion_length tokens loses.")
    missing_eos_penalty: float = setting(0.0, "What a completion loses if it doesn't end.")
    failure_penalty: float = setting(0.0, "How far below the worst honest reward a failed completion lies.")
    max_failure_rate: float = setting(0.5, "The share of recent rows that may fail before the run stops.")
    heldout_samples: int = setting(1, "Completions for each held-out prompt.")

    def options(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if name != "heldout_samples"}
        try:
            return options | {"rubrics": json.loads(self.rubrics) if isinstance(self.rubrics, str) else self.rubrics}
        except json.JSONDecodeError as error:
            raise InputError(f"`rubrics` must be a mapping from rubric to weight ({error}).") from error


def main(command: str, argv: Sequence[str]) -> None:
    trainer_class, config_class, defaults = _ALGORITHMS[command]
    classes = (DataArguments, JudgeArguments, RewardArguments, ModelConfig, config_class)
    data, judge_args, reward_args, model_args, args = parse(command, classes, argv, **defaults)
    train_rows, heldout_rows = data.rows(["prompt"]), data.rows(["prompt"], heldout=True)
    judge = judge_args.build(args.seed)
    reward = JudgeReward(
        judge,
        judge_args.rubric,
        length_limit=args.max_completion_length or 1024,
        eos_token_id=[],
        **reward_args.options(),
    )
    if len(train_rows) < (needed := args.generation_batch_size // args.num_generations):
        raise InputError(
            f"A rollout takes {needed} prompts, but the dataset has {len(train_rows)}. Use a smaller batch."
        )
    folder = Path(args.output_dir)
    if not run_folder.claim(
        folder,
        data,
        judge_args,
        reward_args,
        model_args,
        args,
        content=[train_rows, heldout_rows, reward.weighted_rubrics.rubrics],
    ):
        return

    with hub.loading(model_args.model_name_or_path):
        trainer = trainer_class(
            reward_funcs=reward,
            train_dataset=_prompts(train_rows),
            eval_dataset=_prompts(heldout_rows) if heldout_rows else None,
            **model_options(model_args, args),
        )
    reward.eos_token_ids = set(trainer.eos_token_ids)
    comparison = heldout.BeforeAndAfter(trainer, heldout_rows, reward_args.heldout_samples)
    trainer.add_callback(comparison)
    trainer.train(args.resume_from_checkpoint or run_folder.last_checkpoint(folder))
    trainer.save_model()
    if heldout_rows and args.process_index == 0:
        # Win rates within a group always average 0.5, so only the starting policy shows pairwise progress.
        heldout.report(
            connect(judge), reward.weighted_rubrics, comparison.rows, folder, win_rate=reward.method == "pairwise"
        )
    run_folder.finish(folder)


def _prompts(rows: list[dict[str, Any]]) -> Any:
    """Without the columns that would clash with what TRL passes to a reward function."""
    dataset = as_dataset(rows)
    return dataset.remove_columns([name for name in ("prompts", "completions") if name in dataset.column_names])
