"""Iterated DPO. Each round samples the latest policy, has the judge make pairs of the samples, and trains on those."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.recipes import run_length
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.judged_pairs import JudgedPairs
from prometheus_train.recipes.dpo.pairs import are_pairs, for_training
from prometheus_train.recipes.dpo.training import Training

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rounds:
    start: str
    judged_pairs: JudgedPairs
    training: Training
    evaluation_rows: Rows
    """Held-out pairs or prompts. Empty unless the trainer evaluates."""

    def run_on_pairs(self, pairs: Rows, folder: Path) -> None:
        """Train once, on the dataset's own pairs."""
        self.training.run(for_training(pairs), self._heldout_pairs(self.start, 1, folder), self.start, folder)

    def run(self, prompts: Rows, rounds: int, output_dir: Path, after_each: Callable[[int, Path], None]) -> Path:
        """Run the rounds that aren't done yet, and return the folder with the last one's policy.

        `after_each` gets every round's number and folder, also if an earlier start has finished that round.
        """
        policy = self.start
        for number in range(1, rounds + 1):
            folder = run_length.round_folder(output_dir, number)
            self._run_round(prompts, number, policy, folder)
            after_each(number, folder)
            policy = str(folder)
        return folder

    def _run_round(self, prompts: Rows, number: int, policy: str, folder: Path) -> None:
        """Each stage leaves a file in the round's folder, and is skipped if that file is there."""
        done_file = folder / run_length.ROUND_DONE_FILE
        if on_rank_zero(done_file.exists):
            return
        logger.info("Round %d", number)
        pairs = self.judged_pairs.of(prompts, f"prompts of round {number}", policy, number, folder / "pairs.jsonl")
        heldout_pairs = self._heldout_pairs(policy, number, folder)
        self.training.run(pairs, heldout_pairs, policy, folder, reference=self._reference_for(policy))
        on_rank_zero(done_file.touch)

    def _heldout_pairs(self, policy: str, number: int, folder: Path) -> Rows:
        rows = self.evaluation_rows
        if not rows:
            return []
        if are_pairs(rows):
            return for_training(rows)
        return self.judged_pairs.of(rows, "held-out prompts", policy, number, folder / "heldout-pairs.jsonl")

    def _reference_for(self, policy: str) -> str | None:
        """None where the reference is the policy as the round begins, which TRL provides by itself."""
        if self.judged_pairs.round_args.reference_policy == "previous" or policy == self.start:
            return None
        return self.start
