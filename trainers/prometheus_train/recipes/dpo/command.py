"""A DPO run from start to end: read the recipe, train, and report on the held-out prompts."""

from collections.abc import Sequence
from pathlib import Path

from trl import DPOConfig, ModelConfig

from prometheus_reward import Rubric
from prometheus_reward.rows import WeightedRubrics
from prometheus_reward.runtime import Ranks
from prometheus_train.recipes import heldout, run_folder, whole_model
from prometheus_train.recipes.arguments import RANKS_APART, DataArguments, JudgeArguments, model_options, parse
from prometheus_train.recipes.dpo.arguments import RoundArguments
from prometheus_train.recipes.dpo.pairs import PAIR, for_training, problem_with_row
from prometheus_train.recipes.dpo.rounds import Rounds
from prometheus_train.recipes.dpo.sampling import sample_heldout
from prometheus_train.recipes.dpo.training import train_on_pairs
from prometheus_train.recipes.prompts import problem_with_prompt


def main(command: str, argv: Sequence[str]) -> None:
    classes = (DataArguments, JudgeArguments, RoundArguments, ModelConfig, DPOConfig)
    data, judge_args, round_args, model_args, args = parse(
        command, classes, argv, max_length=None, ddp_timeout=RANKS_APART
    )
    # Pairs where the data have them, unless the recipe asks for rounds.
    forms = [["prompt"]] if round_args.rounds else [PAIR, ["prompt"]]
    train = data.load(*forms, check=problem_with_row)
    held_out = data.load(["prompt"], heldout=True, check=problem_with_prompt)
    rows, heldout_rows = train.rows, held_out.rows
    # Before the claim, since it adds the loading options to `args`, and they are part of the recorded recipe.
    start = model_options(model_args, args)["model"]
    judge = judge_args.build(args.seed)
    rubric = None if judge_args.rubric is None else Rubric.load(judge_args.rubric)
    folder = Path(args.output_dir)
    settings = (data, judge_args, round_args, model_args, args)
    if not run_folder.claim(folder, *settings, content=[train.as_given, held_out.as_given, rubric]):
        return

    samples = round_args.heldout_samples
    before = heldout.completions_before(
        folder, [heldout_rows, samples], lambda: sample_heldout(start, heldout_rows, round_args, args)
    )
    if round_args.rounds is None and set(PAIR) <= rows[0].keys():
        train_on_pairs(for_training(rows), start, folder, model_args, args)
    else:
        last_round = Rounds(judge, rubric, rows, round_args, model_args, args).run()
        if args.should_save:
            whole_model.copy(last_round, folder)
    Ranks().wait()

    after = sample_heldout(str(folder), heldout_rows, round_args, args)
    if heldout_rows and args.process_index == 0:
        repeated = [row for row in heldout_rows for _ in range(samples)]
        compared = [row | {"before": old, "after": new} for row, old, new in zip(repeated, before, after, strict=True)]
        pairwise = round_args.method == "pairwise"
        heldout.report(judge, WeightedRubrics.load(rubric), compared, folder, win_rate=pairwise)
    run_folder.finish(folder)
