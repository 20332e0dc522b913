"""Iterated DPO. Each round samples the latest policy, has the judge make pairs of the samples, and trains on those."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from trl import DPOConfig, ModelConfig

from prometheus_reward import Judge, JudgeError, Rubric
from prometheus_reward.jobs import Context, Pairs, Summary, records, report, work_folder
from prometheus_reward.judging import Method, connect
from prometheus_reward.runtime import Ranks, Store
from prometheus_reward.tables import Row, write_table
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.arguments import RoundArguments
from prometheus_train.recipes.dpo.sampling import open_sampler
from prometheus_train.recipes.dpo.training import train_on_pairs
from prometheus_train.recipes.prompts import in_trl_form

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rounds:
    judge: Judge
    rubric: Rubric | None
    prompts: Rows
    round_args: RoundArguments
    model_args: ModelConfig
    args: DPOConfig

    def run(self) -> Path:
        """Run the rounds that aren't done yet, and return the folder with the last one's policy."""
        policy = self.model_args.model_name_or_path
        for number in range(1, (self.round_args.rounds or 1) + 1):
            folder = Path(self.args.output_dir) / f"round-{number}"
            self._run_round(number, policy, folder)
            policy = str(folder)
        return folder

    def _run_round(self, number: int, policy: str, folder: Path) -> None:
        """Each stage leaves a file in the round's folder, and is skipped if that file is there."""
        pairs_file, done_file = folder / "pairs.jsonl", folder / "done"
        if on_rank_zero(done_file.exists):
            return
        logger.info("Round %d", number)
        if not on_rank_zero(pairs_file.exists):
            self._write_pairs(number, policy, pairs_file)
        with pairs_file.open("rb") as lines:
            pairs = [json.loads(line) for line in lines]
        train_on_pairs(pairs, policy, folder, self.model_args, self.args, reference=self._reference_for(policy))
        on_rank_zero(done_file.touch)

    def _reference_for(self, policy: str) -> str | None:
        """None where the reference is the policy as the round begins, which TRL provides by itself."""
        start = self.model_args.model_name_or_path
        if self.round_args.reference_policy == "previous" or policy == start:
            return None
        return start

    def _write_pairs(self, number: int, policy: str, pairs_file: Path) -> None:
        """Each rank samples and judges a share of the prompts, and keeps its work until the file is written."""
        ranks = Ranks()
        with work_folder(pairs_file.parent / f"pairs-{ranks.rank}.partial") as store:
            pairs = ranks.gather_from(lambda: self._judged_pairs(number, policy, ranks.share(self.prompts), store))
            if not pairs:
                raise JudgeError(f"Round {number} gave no pairs. Sample more, or hotter, or lower `min_gap`.")
            on_rank_zero(lambda: write_table(pairs, pairs_file))

    def _judged_pairs(self, number: int, policy: str, prompts: Rows, store: Store) -> Rows:
        """What the `pairs` command makes of these prompts."""
        round_args = self.round_args
        judge = connect(self.judge, store)
        seed = self.args.seed + number
        sampler = open_sampler(policy, round_args, self.args, round_args.num_generations, seed, store)
        context = Context(judge, self.rubric, sampler, ["prompt"], ["prompt"], Summary())
        rows = (Row(f"prompt {position}", {}, in_trl_form(row)) for position, row in enumerate(prompts, 1))
        method = cast(Method, round_args.method)
        operation = Pairs(method, round_args.all_pairs, round_args.min_gap, keep_sampled_text=True)
        pairs = list(records(operation, context, rows, len(prompts)))
        if prompts:
            report(context, self.rubric.criteria if self.rubric else "each row's own, else helpfulness")
        return pairs
