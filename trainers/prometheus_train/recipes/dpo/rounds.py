"""Iterated DPO. Each round samples the latest policy, has the judge make pairs of the samples, and trains on those."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from prometheus_reward import Judge, JudgeError
from prometheus_reward.jobs import Context, Pairs, Summary, records, work_folder
from prometheus_reward.judging import Method, connect
from prometheus_reward.rows import AnyRubric, rubric_in_words
from prometheus_reward.runtime import Ranks, Store, on_rank_zero
from prometheus_reward.tables import Row, write_table
from prometheus_train.recipes import failures, run_folder
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.dpo_arguments import RoundArguments
from prometheus_train.recipes.dpo.pair_rows import are_pairs, for_training
from prometheus_train.recipes.dpo.sampling import Samplers
from prometheus_train.recipes.dpo.training import Training
from prometheus_train.recipes.prompts import in_trl_form

logger = logging.getLogger(__name__)


class _RankPairs(NamedTuple):
    """The pairs made from one rank's prompts, and a message for each failure."""

    pairs: Rows
    errors: list[str]


@dataclass(frozen=True)
class Rounds:
    start: str
    """The name of the starting policy."""
    judge: Judge
    rubric: AnyRubric | None
    samplers: Samplers
    training: Training
    evaluation_rows: Rows
    """Held-out pairs or prompts. Empty unless the trainer evaluates."""
    round_args: RoundArguments
    seed: int

    def run_on_pairs(self, pairs: Rows, folder: Path) -> None:
        """Train once, on the dataset's own pairs."""
        self.training.run(for_training(pairs), self._heldout_pairs(self.start, 1, folder), self.start, folder)

    def run(self, prompts: Rows, rounds: int, output_dir: Path, after_each: Callable[[int, Path], None]) -> Path:
        """Run the rounds that aren't done yet, and return the folder with the last one's policy.

        `after_each` gets every round's number and folder, also if an earlier start has finished that round.
        """
        policy = self.start
        for number in range(1, rounds + 1):
            folder = run_folder.round_folder(output_dir, number)
            self._run_round(prompts, number, policy, folder)
            after_each(number, folder)
            policy = str(folder)
        return folder

    def _run_round(self, prompts: Rows, number: int, policy: str, folder: Path) -> None:
        """Each stage leaves a file in the round's folder, and is skipped if that file is there."""
        done_file = folder / run_folder.ROUND_DONE_FILE
        if on_rank_zero(done_file.exists):
            return
        logger.info("Round %d", number)
        pairs = self._judged_pairs(prompts, f"prompts of round {number}", policy, number, folder / "pairs.jsonl")
        heldout_pairs = self._heldout_pairs(policy, number, folder)
        # Given no reference, TRL uses the policy as the round begins.
        is_own_reference = self.round_args.reference_policy == "previous" or policy == self.start
        self.training.run(pairs, heldout_pairs, policy, folder, reference=None if is_own_reference else self.start)
        on_rank_zero(done_file.touch)

    def _heldout_pairs(self, policy: str, number: int, folder: Path) -> Rows:
        rows = self.evaluation_rows
        if not rows:
            return []
        if are_pairs(rows):
            return for_training(rows)
        return self._judged_pairs(rows, "held-out prompts", policy, number, folder / "heldout-pairs.jsonl")

    def _judged_pairs(self, prompts: Rows, name: str, policy: str, round_number: int, file: Path) -> Rows:
        """Return the pairs in `file`, making them first if it doesn't exist. Messages call the prompts `name`."""
        if not on_rank_zero(file.exists):
            self._write_pairs(prompts, name, policy, round_number, file)
        with file.open("rb") as lines:
            return [json.loads(line) for line in lines]

    def _write_pairs(self, prompts: Rows, name: str, policy: str, round_number: int, file: Path) -> None:
        """Each rank samples and judges a share of the prompts, and keeps its work until the file is written."""
        ranks = Ranks()
        own_rows = ranks.share([Row(f"prompt {i}", {}, in_trl_form(row)) for i, row in enumerate(prompts, 1)])
        with work_folder(file.with_name(f"{file.stem}-{ranks.rank}.partial")) as store:
            with self.samplers.turn_of(policy):
                shares = ranks.gather_from(lambda: [self._sample_and_judge(own_rows, policy, round_number, store)])
            errors = [error for share in shares for error in share.errors]
            failures.stop_if_too_many(errors, len(prompts), name, self.round_args.max_failure_rate)
            pairs = [pair for share in shares for pair in share.pairs]
            if not pairs:
                raise JudgeError(f"The {name} gave no pairs. Sample more, or hotter, or lower `min_gap`.")
            on_rank_zero(lambda: write_table(pairs, file))

    def _sample_and_judge(self, rows: list[Row], policy: str, round_number: int, store: Store) -> _RankPairs:
        """Make pairs from these prompts as the `pairs` command does."""
        round_args, summary = self.round_args, Summary()
        judge = connect(self.judge, store)
        seed = self.seed + round_number
        sampler = self.samplers.open(policy, round_args.num_generations, seed, store)
        context = Context(judge, self.rubric, sampler, ["prompt"], ["prompt"], summary)
        method = cast(Method, round_args.method)
        operation = Pairs(method, round_args.all_pairs, round_args.min_gap, keep_sampled_text=True)
        pairs = list(records(operation, context, iter(rows), len(rows)))
        rubric = rubric_in_words(self.rubric)
        logger.info("%s", judge.in_words(rubric))
        logger.info("\n".join(summary.lines(judge.tally, judge.cache.hits)))
        # A summary keeps one message for each cause, after the position of its first row.
        messages = {cause: example.partition(": ")[2] for cause, example in summary.examples.items()}
        return _RankPairs(pairs, [messages[cause] for cause in summary.errors.elements()])
