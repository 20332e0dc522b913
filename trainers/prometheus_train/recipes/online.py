"""`prometheus-train ppo`, `grpo` and `rloo`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import ModelConfig, RLOOConfig

from prometheus_reward import JudgeReward
from prometheus_reward.rows import rubrics_in
from prometheus_train.ppo import PPOConfig, PPOTrainer
from prometheus_train.recipes import failures, heldout, run_folder, whole_model
from prometheus_train.recipes.arguments import (
    DataArguments,
    JudgeArguments,
    check_something_to_evaluate,
    model_options,
    parse,
)
from prometheus_train.recipes.heldout_callback import HeldoutCallback
from prometheus_train.recipes.prompts import problem_with_prompt, prompt_dataset
from prometheus_train.recipes.saved_model import building_trainer
from prometheus_train.safeguards import GRPOConfig, GRPOTrainer, RLOOTrainer, check_enough_prompts
from prometheus_train.setting import setting

# The trainer, its config, and the defaults that a judge's rewards call for (see each `_check_algorithm` for why).
_ALGORITHMS: dict[str, tuple[Any, type, dict[str, Any]]] = {
    "ppo": (PPOTrainer, PPOConfig, {}),
    "grpo": (GRPOTrainer, GRPOConfig, {"scale_rewards": "batch"}),
    "rloo": (RLOOTrainer, RLOOConfig, {"beta": 0.0}),
}


@dataclass
class RewardArguments:
    criteria_dropout: float = setting(0.0, "The share of a checklist's criteria left out, drawn once for each group.")
    method: str = setting("absolute", "absolute or pairwise.")
    baseline_column: str | None = setting(None, "The column with the completion to beat, for pairwise rewards.")
    length_penalty: float = setting(0.0, "What a completion of max_completion_length tokens loses.")
    missing_eos_penalty: float = setting(0.0, "What a completion loses if it doesn't end.")
    failure_penalty: float = setting(0.0, "How far below the worst honest reward a failed completion lies.")
    max_failure_rate: float = failures.max_failure_rate_key("recent rows")
    heldout_samples: int = setting(1, "Completions for each held-out prompt.")

    def __post_init__(self) -> None:
        heldout.check_samples(self.heldout_samples)

    def reward_options(self) -> dict[str, Any]:
        """The keys that are arguments of `JudgeReward`."""
        return {name: value for name, value in vars(self).items() if name != "heldout_samples"}


def main(command: str, argv: Sequence[str]) -> None:
    trainer_class, config_class, defaults = _ALGORITHMS[command]
    classes = (DataArguments, JudgeArguments, RewardArguments, ModelConfig, config_class)
    settings = parse(command, classes, argv, **defaults)
    data, judge_args, reward_args, model_args, args = settings
    train = data.load(["prompt"], check=problem_with_prompt)
    held_out = data.load(["prompt"], heldout=True, check=problem_with_prompt)
    train_rows, heldout_rows = train.rows, held_out.rows
    check_something_to_evaluate(args, bool(heldout_rows))
    folder = Path(args.output_dir)
    judge = judge_args.build(args.seed, folder)
    reward = JudgeReward(
        judge,
        judge_args.rubric,
        rubrics=judge_args.rubrics,
        length_limit=args.max_completion_length or 1024,
        eos_token_id=[],  # Known only once the trainer has loaded the policy.
        **reward_args.reward_options(),
    )
    check_enough_prompts(len(train_rows), args)
    if not run_folder.claim(folder, *settings, content=[train.as_given, held_out.as_given, rubrics_in(reward.rubric)]):
        return

    with building_trainer(model_args.model_name_or_path):
        trainer = trainer_class(
            reward_funcs=reward,
            train_dataset=prompt_dataset(train_rows),
            eval_dataset=prompt_dataset(heldout_rows) if heldout_rows else None,
            **model_options(model_args, args),
        )
    reward.eos_token_ids = set(trainer.eos_token_ids)
    heldout_callback = HeldoutCallback(trainer, heldout_rows, reward_args.heldout_samples)
    trainer.add_callback(heldout_callback)
    run_folder.train(trainer)
    whole_model.save_unmerged(trainer, folder)

    if heldout_rows and args.process_index == 0:
        # Win rates within a group always average 0.5, so only the starting policy shows pairwise progress.
        pairwise = reward.method == "pairwise"
        heldout.report(judge, reward.rubric, heldout_callback.rows, folder, win_rate=pairwise)
    run_folder.finish(folder)
