"""Finds the policy that the second judge likes best, and keeps its weights in a best-N folder."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from prometheus_reward.runtime import Ranks, on_rank_zero
from prometheus_train.watch.changes import paired_change
from prometheus_train.watch.evaluation import SECOND_JUDGE, Evaluation, History

Save = Callable[[Path], None]
"""Saves the current policy into a folder. Every rank calls it."""

_FLOAT_NOISE = 1e-4
_OUR_FOLDER = re.compile(r"best-\d+(\.partial)?")  # Not checkpoint-N, which `save_total_limit` would delete.


def liked_best(evaluations: Iterable[Evaluation]) -> Evaluation | None:
    """Return the evaluation that the second judge grades highest on shared prompts, or the earlier one in a tie."""
    best = None
    for each in evaluations:
        if SECOND_JUDGE not in each.gradings:
            continue
        if best is None or _lead(each, best) > _FLOAT_NOISE:
            best = each
    return best


def best_kept(evaluations: Iterable[Evaluation]) -> Evaluation | None:
    """Return the best evaluation whose weights are available. The user always has those of the starting policy."""
    return liked_best(each for each in evaluations if each.policy or each.step == 0)


@dataclass
class Keeper:
    """Saves the best policy's weights, and deletes those that it replaces. Every rank must make each call."""

    run_folder: Path
    history: History
    checkpoint: int = 0
    """The step from which the run would carry on if it were restarted now."""

    def resume(self, step: int) -> None:
        self.checkpoint = step
        for evaluation in self.history.evaluations:
            if evaluation.policy and not on_rank_zero((self.run_folder / evaluation.policy).exists):
                evaluation.policy = None
        self._delete_all_but([evaluation.policy for evaluation in self.history.evaluations])

    def keep_if_best(self, now: Evaluation, save: Save) -> None:
        best_so_far = best_kept(each for each in self.history.evaluations if each is not now)
        if liked_best([best_so_far, now] if best_so_far else [now]) is not now:
            return
        folder = self.run_folder / f"best-{now.step}"
        draft = folder.with_suffix(".partial")
        on_rank_zero(lambda: shutil.rmtree(folder, ignore_errors=True))  # A restarted run may come to this step again.
        save(draft)
        Ranks().wait()
        on_rank_zero(lambda: draft.rename(folder))
        now.policy = folder.name

    def delete_outdated(self) -> None:
        """Delete the saved policies that a better one has replaced.

        The best one up to the last checkpoint stays too, since a restarted run forgets all that came after.
        """
        evaluations = self.history.evaluations
        kept = [each for each in evaluations if each.policy and _OUR_FOLDER.fullmatch(each.policy)]
        if not kept or any(SECOND_JUDGE not in each.gradings for each in kept):
            return
        up_to_checkpoint = [each for each in evaluations if each.step <= self.checkpoint]
        wanted = [each.policy for each in (best_kept(evaluations), best_kept(up_to_checkpoint)) if each]
        for each in kept:
            if each.policy not in wanted:
                each.policy = None
                self.history.save(each)
        self._delete_all_but(wanted)

    def _delete_all_but(self, wanted: Collection[str | None]) -> None:
        def delete() -> None:
            for folder in self.run_folder.glob("best-*"):
                if _OUR_FOLDER.fullmatch(folder.name) and folder.name not in wanted:
                    shutil.rmtree(folder)

        on_rank_zero(delete)


def _lead(one: Evaluation, other: Evaluation) -> float:
    return paired_change(other.scores(SECOND_JUDGE), one.scores(SECOND_JUDGE)).value or 0.0
