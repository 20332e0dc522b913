"""A DPO run from start to end: read the recipe, train, and report on the held-out prompts."""

from collections.abc import Sequence
from pathlib import Path

from trl import DPOConfig, ModelConfig

from prometheus_reward.runtime import Ranks
from prometheus_train.online import will_evaluate
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.recipes import heldout, run_folder, run_length, whole_model
from prometheus_train.recipes.arguments import (
    RANKS_APART,
    DataArguments,
    JudgeArguments,
    check_something_to_evaluate,
    model_options,
    parse,
)
from prometheus_train.recipes.dpo.arguments import RoundArguments, VLLMArguments
from prometheus_train.recipes.dpo.judged_pairs import JudgedPairs
from prometheus_train.recipes.dpo.memory import load_models_whole
from prometheus_train.recipes.dpo.pairs import PAIR, are_pairs, problem_with_row
from prometheus_train.recipes.dpo.rounds import Rounds
from prometheus_train.recipes.dpo.sampling import Samplers
from prometheus_train.recipes.dpo.training import Training
from prometheus_train.recipes.dpo.vllm_policy import VLLMPolicy, check_vllm_can_sample
from prometheus_train.recipes.dpo.watching import LogCallback, samples_in_pairs
from prometheus_train.recipes.prompts import problem_with_prompt
from prometheus_train.recipes.saved_model import SavedModel, check_loading_options
from prometheus_train.recipes.second_judge import SecondJudgeArguments
from prometheus_train.watch import JudgeGrader, Sample, Watch


def main(command: str, argv: Sequence[str]) -> None:
    ours = (DataArguments, JudgeArguments, SecondJudgeArguments, RoundArguments, VLLMArguments)
    data, judge_args, second_args, round_args, vllm_args, model_args, args = parse(
        command, (*ours, ModelConfig, DPOConfig), argv, max_length=None, ddp_timeout=RANKS_APART
    )
    load_models_whole()
    choice = judge_args.rubric_choice
    # Pairs where the data have them, unless the recipe asks for rounds.
    forms = [["prompt"]] if round_args.rounds else [PAIR, ["prompt"]]
    train = data.load(choice, *forms, check=problem_with_row)
    held_out = data.load(choice, ["prompt"], heldout=True, check=problem_with_prompt)
    rows, heldout_rows = train.rows, held_out.rows
    check_something_to_evaluate(args, bool(heldout_rows))
    evaluation_rows = []
    if will_evaluate(args):  # Pairs, if the held-out rows have them.
        evaluation_rows = data.load(choice, PAIR, ["prompt"], heldout=True, check=problem_with_row).rows
    on_own_pairs = round_args.rounds is None and are_pairs(rows)
    round_count = 0 if on_own_pairs else (round_args.rounds or 1)
    # Before the claim, since it adds the loading options to `args`, and they are part of the recorded recipe.
    start = model_options(model_args, args)["model"]
    check_loading_options(args)
    folder = Path(args.output_dir)
    judge = judge_args.build(args.seed, folder)
    if vllm_args.use_vllm:
        check_vllm_can_sample(vllm_args, SavedModel.of(start, args), judge)
    rubric = choice.load()
    second_judge = second_args.build(judge, rubric, args.seed, bool(heldout_rows))
    settings = (data, judge_args, round_args, model_args, args)
    if not run_folder.claim(folder, *settings, content=[train.as_given, held_out.as_given, rubric], rounds=round_count):
        return

    samplers = Samplers(round_args, args, VLLMPolicy(vllm_args, args) if vllm_args.use_vllm else None)
    repeated = heldout.repeated(heldout_rows, round_args.heldout_samples)
    unit = "step" if on_own_pairs else "round"
    watch = Watch(folder, repeated, JudgeGrader(judge, rubric, weight=1), second_judge, unit=unit)
    log = LogCallback(watch, folder)
    training = Training(model_args, args, round_args.max_failure_rate, log)
    rounds = Rounds(start, JudgedPairs(judge, rubric, samplers, round_args, args), training, evaluation_rows)

    def sample(policy: str | Path) -> list[Sample]:
        return list(map(Sample.of, repeated, samplers.sample_heldout(str(policy), heldout_rows)))

    def after_round(number: int, round_folder: Path) -> None:
        if not heldout_rows:
            if watch.history.at(number - 1) is None:
                watch.evaluate(number - 1, samples_in_pairs(round_folder, rows))
        elif number < round_count and watch.history.at(number) is None:
            watch.evaluate(number, sample(round_folder), round_folder.name)

    rounds_done = on_rank_zero(lambda: run_length.rounds_done(folder))
    watch.resume(rounds_done)
    log.read_finished_rounds(rounds_done)
    with watch.reporting_a_stop():
        key = [heldout_rows, round_args.heldout_samples]
        before = heldout.samples_before(folder, key, repeated, lambda: sample(start), judge.reasoning_opened)
        if before:
            watch.begin(before)
        if on_own_pairs:
            rounds.run_on_pairs(rows, folder)
            step, policy = log.steps, "."
        else:
            last_round = rounds.run(rows, round_count, folder, after_round)
            if args.should_save:
                whole_model.copy(last_round, folder)
            step, policy = round_count, last_round.name
        Ranks().wait()
        if before:
            watch.compare(step, sample(folder), policy, pairwise=round_args.method == "pairwise")
    watch.finish()
    run_folder.finish(folder)
