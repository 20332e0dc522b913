"""A DPO run from start to end: read the recipe, train, and report on the held-out prompts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from trl import DPOConfig, ModelConfig

from prometheus_reward.runtime import Ranks, on_rank_zero, write_json
from prometheus_train.online import will_evaluate
from prometheus_train.recipes import prompts, run_folder, saved_model
from prometheus_train.recipes.arguments import (
    RANKS_APART,
    DataArguments,
    JudgeArguments,
    Rows,
    check_something_to_evaluate,
    model_options,
    parse,
)
from prometheus_train.recipes.dpo.dpo_arguments import RoundArguments, VLLMArguments
from prometheus_train.recipes.dpo.memory import load_models_whole
from prometheus_train.recipes.dpo.pair_rows import PAIR, SIDES, are_pairs, problem_with_row
from prometheus_train.recipes.dpo.rounds import Rounds
from prometheus_train.recipes.dpo.sampling import Samplers
from prometheus_train.recipes.dpo.training import Training
from prometheus_train.recipes.dpo.vllm_policy import VLLMPolicy, check_vllm_can_sample
from prometheus_train.recipes.saved_model import SavedModel
from prometheus_train.recipes.second_judge import SecondJudgeArguments
from prometheus_train.watch import HISTORY_FOLDER, JudgeGrader, Watch, WatchedSample, id_of

_MAX_SAMPLES = 512


def main(command: str, argv: Sequence[str]) -> None:
    ours = (DataArguments, JudgeArguments, SecondJudgeArguments, RoundArguments, VLLMArguments)
    data, judge_args, second_args, round_args, vllm_args, model_args, args = parse(
        command, (*ours, ModelConfig, DPOConfig), argv, max_length=None, ddp_timeout=RANKS_APART
    )
    load_models_whole()
    choice = judge_args.rubric_choice
    # Train on the dataset's pairs if it has them, unless the recipe asks for rounds.
    forms = [["prompt"]] if round_args.rounds else [PAIR, ["prompt"]]
    train = data.load(choice, *forms, check=problem_with_row)
    held_out = data.load(choice, ["prompt"], heldout=True, check=prompts.problem_with_prompt)
    rows, heldout_rows = train.rows, held_out.rows
    check_something_to_evaluate(args, bool(heldout_rows))
    evaluation_rows = []
    if will_evaluate(args):  # The held-out rows are read as pairs if they have those columns.
        evaluation_rows = data.load(choice, PAIR, ["prompt"], heldout=True, check=problem_with_row).rows
    on_own_pairs = round_args.rounds is None and are_pairs(rows)
    round_count = 0 if on_own_pairs else (round_args.rounds or 1)
    # This must precede the claim: it adds the loading options to `args`, and they are part of the recorded recipe.
    start = model_options(model_args, args)["model"]
    saved_model.check_loading_options(args)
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
    repeated = prompts.repeated(heldout_rows, round_args.heldout_samples)
    unit = "step" if on_own_pairs else "round"
    watch = Watch(folder, repeated, JudgeGrader(judge, rubric, weight=1), second_judge, unit=unit)
    log = _LogCallback(watch, folder)
    training = Training(model_args, args, round_args.max_failure_rate, log)
    rounds = Rounds(start, judge, rubric, samplers, training, evaluation_rows, round_args, args.seed)

    def sample(policy: str | Path) -> list[WatchedSample]:
        return list(map(WatchedSample.of, repeated, samplers.sample_heldout(str(policy), heldout_rows)))

    def after_round(number: int, round_folder: Path) -> None:
        if not heldout_rows:
            if watch.history.at(number - 1) is None:
                watch.evaluate(number - 1, _samples_in_pairs(round_folder, rows))
        elif number < round_count and watch.history.at(number) is None:
            watch.evaluate(number, sample(round_folder), round_folder.name)

    rounds_done = on_rank_zero(lambda: run_folder.rounds_done(folder))
    watch.resume(rounds_done)
    log.read_finished_rounds(rounds_done)
    with watch.reporting_a_stop():
        key = [heldout_rows, round_args.heldout_samples]
        before = prompts.samples_before(folder, key, repeated, lambda: sample(start), judge.reasoning_opened)
        if before:
            watch.begin(before)
        if on_own_pairs:
            rounds.run_on_pairs(rows, folder)
            step, policy = log.steps, "."
        else:
            last_round = rounds.run(rows, round_count, folder, after_round)
            if args.should_save:
                saved_model.copy(last_round, folder)
            step, policy = round_count, last_round.name
        Ranks().wait()
        if before:
            watch.compare(step, sample(folder), policy, pairwise=round_args.method == "pairwise")
    watch.finish()
    run_folder.finish(folder)


@dataclass(eq=False)
class _LogCallback(TrainerCallback):
    """Joins the rounds' training logs for the watch, since each round's trainer counts its steps from 0."""

    watch: Watch
    folder: Path
    log: list[dict[str, Any]] = field(default_factory=list)
    """The joined log of the rounds that have been trained."""

    def read_finished_rounds(self, rounds: int) -> None:
        files = [self._file_of(run_folder.round_folder(self.folder, number)) for number in range(1, rounds + 1)]
        for round_log in on_rank_zero(lambda: [json.loads(file.read_bytes()) for file in files if file.exists()]):
            self.log = self._joined(round_log)
        self.watch.training_logged(self.log, "Sampling and judging.")

    @property
    def steps(self) -> int:
        return self.log[-1]["step"] if self.log else 0

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        status = f"At step {state.global_step:,} of {state.max_steps:,} in {Path(args.output_dir).name}."
        self.watch.training_logged(self._joined(state.log_history), status)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.log = self._joined(state.log_history)
        if state.is_world_process_zero and Path(args.output_dir) != self.folder:
            (self.folder / HISTORY_FOLDER).mkdir(exist_ok=True)
            write_json(self._file_of(Path(args.output_dir)), state.log_history)

    def _joined(self, round_log: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.log + [entry | {"step": self.steps + entry["step"]} for entry in round_log]

    def _file_of(self, round_folder: Path) -> Path:
        return self.folder / HISTORY_FOLDER / f"log-{round_folder.name}.json"


def _samples_in_pairs(round_folder: Path, rows: Rows) -> list[WatchedSample]:
    """Return completions from a round's pairs, which show the policy as that round began. `rows` have the rubrics."""

    def read_first_pair_of_each_prompt() -> list[WatchedSample]:
        unseen = {id_of(prompts.in_trl_form(row)["prompt"]): row for row in rows}
        samples: list[WatchedSample] = []
        with (round_folder / "pairs.jsonl").open("rb") as lines:
            for pair in map(json.loads, lines):
                if row := unseen.pop(id_of(pair["prompt"]), None):
                    samples += [WatchedSample.of(row, pair[side]) for side in SIDES]
                if len(samples) >= _MAX_SAMPLES:
                    break
        return samples

    return on_rank_zero(read_first_pair_of_each_prompt)
