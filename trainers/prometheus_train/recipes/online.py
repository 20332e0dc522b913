"""The commands `prometheus-train ppo`, `grpo` and `rloo`, which train a policy online on a judge's rewards."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl import ModelConfig, RLOOConfig

from prometheus_reward import InputError, JudgeReward
from prometheus_reward.rows import rubrics_in
from prometheus_train.online import GRPOConfig, GRPOTrainer, RLOOTrainer, check_enough_prompts, will_evaluate
from prometheus_train.ppo import PPOConfig, PPOTrainer
from prometheus_train.recipes import failures, prompts, reward_functions, run_folder, saved_model
from prometheus_train.recipes.arguments import (
    DataArguments,
    JudgeArguments,
    check_something_to_evaluate,
    model_options,
    parse,
)
from prometheus_train.recipes.second_judge import SecondJudgeArguments
from prometheus_train.recipes.watch_callbacks import HeldoutCallback, RolloutCallback
from prometheus_train.setting import setting
from prometheus_train.watch import JudgeGrader, Watch

logger = logging.getLogger(__name__)

# Each command's trainer, its config, and the defaults that suit a judge's rewards (each `check_algorithm` says why).
_ALGORITHMS: dict[str, tuple[Any, type, dict[str, Any]]] = {
    "ppo": (PPOTrainer, PPOConfig, {}),
    "grpo": (GRPOTrainer, GRPOConfig, {"scale_rewards": "batch"}),
    "rloo": (RLOOTrainer, RLOOConfig, {"beta": 0.0}),
}


@dataclass
class RewardArguments:
    """The keys that are arguments of `JudgeReward`."""

    criteria_dropout: float = setting(0.0, "The share of a checklist's criteria left out, drawn once for each group.")
    method: str = setting("absolute", "How the judge scores completions: absolute or pairwise.")
    baseline_column: str | None = setting(None, "The column with the completion to beat, for pairwise rewards.")
    length_penalty: float = setting(0.0, "What a completion of max_completion_length tokens loses.")
    missing_eos_penalty: float = setting(0.0, "What a completion loses if it doesn't end.")
    failure_penalty: float = setting(0.0, "How far below the worst honest reward a failed completion lies.")
    max_failure_rate: float = failures.max_failure_rate_key("recent rows")


@dataclass
class OnlineArguments:
    reward_funcs: list[str] | None = setting(
        None, "Rewards beside the judge, as module.function or file.py:function. In reward_weights the judge is first."
    )
    heldout_samples: int = setting(1, "Completions for each held-out prompt.")
    watch_steps: int | None = setting(
        None,
        "Steps between evaluations, without an eval_strategy. Default: up to ten evaluations, fewer in a short run.",
    )

    def __post_init__(self) -> None:
        prompts.check_samples(self.heldout_samples)
        if self.watch_steps is not None and self.watch_steps < 1:
            raise InputError("`watch_steps` must be at least 1.")


def main(command: str, argv: Sequence[str]) -> None:
    trainer_class, config_class, defaults = _ALGORITHMS[command]
    ours = (DataArguments, JudgeArguments, SecondJudgeArguments, RewardArguments, OnlineArguments)
    settings = parse(command, (*ours, ModelConfig, config_class), argv, **defaults)
    data, judge_args, second_args, reward_args, online_args, model_args, args = settings
    functions = reward_functions.load_all(online_args.reward_funcs or [])
    judge_weight, *weights = reward_functions.weights_of(args.reward_weights, functions)
    train = data.load(judge_args.rubric_choice, ["prompt"], check=prompts.problem_with_prompt)
    held_out = data.load(judge_args.rubric_choice, ["prompt"], heldout=True, check=prompts.problem_with_prompt)
    train_rows, heldout_rows = train.rows, held_out.rows
    check_something_to_evaluate(args, bool(heldout_rows))
    if online_args.watch_steps and args.eval_strategy != "no":
        logger.warning("`watch_steps` has no effect, since `eval_strategy` says when to evaluate.")
    for function in functions:
        function.check_columns(train_rows, "the dataset")
        if will_evaluate(args):
            function.check_columns(heldout_rows, "the held-out dataset")
    folder = Path(args.output_dir)
    judge = judge_args.build(args.seed, folder)
    reward = JudgeReward(
        judge,
        judge_args.rubric,
        rubrics=judge_args.rubrics,
        negative_points=judge_args.negative_points,
        length_limit=args.max_completion_length or 1024,
        eos_token_id=[],  # It is set below, once the trainer has loaded the policy.
        **vars(reward_args),
    )
    reward.dataset_columns = None  # Loading the datasets has mapped their columns already.
    second_judge = second_args.build(judge, reward.rubric, args.seed, bool(heldout_rows))
    check_enough_prompts(len(train_rows), args)
    if not run_folder.claim(folder, *settings, content=[train.as_given, held_out.as_given, rubrics_in(reward.rubric)]):
        return

    with saved_model.building_trainer(model_args.model_name_or_path):
        trainer = trainer_class(
            reward_funcs=[reward, *(each.function for each in functions)],
            train_dataset=prompts.prompt_dataset(train_rows),
            eval_dataset=prompts.prompt_dataset(heldout_rows) if heldout_rows else None,
            **model_options(model_args, args),
        )
    reward.eos_token_ids = set(trainer.eos_token_ids)
    samples, every = online_args.heldout_samples, online_args.watch_steps
    graders = [each.grader(weight, trainer) for each, weight in zip(functions, weights, strict=True)]
    first_judge = JudgeGrader(judge, reward.rubric, judge_weight)
    watch = Watch(folder, prompts.repeated(heldout_rows, samples), first_judge, second_judge, graders)
    heldout_callback = None
    if heldout_rows:
        heldout_callback = HeldoutCallback(trainer, watch, heldout_rows, samples, every, judge.reasoning_opened)
    trainer.add_callback(heldout_callback or RolloutCallback(trainer, watch, every))

    with watch.reporting_a_stop():
        run_folder.train(trainer)
        saved_model.save_unmerged(trainer, folder)
        if heldout_callback:
            heldout_callback.compare(pairwise=reward.method == "pairwise")
    watch.finish()
    run_folder.finish(folder)
