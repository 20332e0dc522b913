"""Pairs from prompts: the policy is sampled, and the judge chooses among the samples."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from trl import DPOConfig

from prometheus_reward import Judge, JudgeError
from prometheus_reward.jobs import Context, Pairs, Summary, records, work_folder
from prometheus_reward.judging import Method, connect
from prometheus_reward.rows import AnyRubric, rubric_in_words
from prometheus_reward.runtime import Ranks, Store
from prometheus_reward.tables import Row, write_table
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.recipes import failures
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.arguments import RoundArguments
from prometheus_train.recipes.dpo.sampling import Samplers
from prometheus_train.recipes.prompts import in_trl_form

logger = logging.getLogger(__name__)


class _Share(NamedTuple):
    """What came of one rank's prompts."""

    pairs: Rows
    errors: list[str]


@dataclass(frozen=True)
class JudgedPairs:
    judge: Judge
    rubric: AnyRubric | None
    samplers: Samplers
    round_args: RoundArguments
    args: DPOConfig

    def of(self, prompts: Rows, name: str, policy: str, round_number: int, file: Path) -> Rows:
        """The pairs in `file`, which is written first if it isn't there. Messages call the prompts `name`."""
        if not on_rank_zero(file.exists):
            self._write(prompts, name, policy, round_number, file)
        with file.open("rb") as lines:
            return [json.loads(line) for line in lines]

    def _write(self, prompts: Rows, name: str, policy: str, round_number: int, file: Path) -> None:
        """Each rank samples and judges a share of the prompts, and keeps its work until the file is written."""
        ranks = Ranks()
        own_rows = ranks.share([Row(f"prompt {i}", {}, in_trl_form(row)) for i, row in enumerate(prompts, 1)])
        with work_folder(file.with_name(f"{file.stem}-{ranks.rank}.partial")) as store:
            with self.samplers.turn_of(policy):
                shares = ranks.gather_from(lambda: [self._judge(own_rows, policy, round_number, store)])
            errors = [error for share in shares for error in share.errors]
            failures.stop_if_too_many(errors, len(prompts), name, self.round_args.max_failure_rate)
            pairs = [pair for share in shares for pair in share.pairs]
            if not pairs:
                raise JudgeError(f"The {name} gave no pairs. Sample more, or hotter, or lower `min_gap`.")
            on_rank_zero(lambda: write_table(pairs, file))

    def _judge(self, rows: list[Row], policy: str, round_number: int, store: Store) -> _Share:
        """What the `pairs` command makes of these prompts."""
        round_args, summary = self.round_args, Summary()
        judge = connect(self.judge, store)
        seed = self.args.seed + round_number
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
        return _Share(pairs, [messages[cause] for cause in summary.errors.elements()])
