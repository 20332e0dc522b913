"""The policy that the second judge likes best, and the folders that keep it."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from prometheus_reward.runtime import Ranks
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.watch.changes import paired_change
from prometheus_train.watch.evaluation import SECOND_JUDGE, Evaluation

Save = Callable[[Path], None]
"""Saves the policy as it is now. Every rank calls it."""

_FLOAT_NOISE = 1e-4
_OUR_FOLDER = re.compile(r"best-\d+(\.partial)?")  # Not checkpoint-N, which `save_total_limit` would delete.


def liked_best(evaluations: Iterable[Evaluation]) -> Evaluation | None:
    """The earlier of two equals. Two are compared on the prompts that both have grades for."""
    best = None
    for each in evaluations:
        if SECOND_JUDGE not in each.gradings:
            continue
        if best is None or _lead(each, best) > _FLOAT_NOISE:
            best = each
    return best


def best_kept(evaluations: Iterable[Evaluation]) -> Evaluation | None:
    """Of those whose weights there are. The user has the starting policy's."""
    return liked_best(each for each in evaluations if each.policy or each.step == 0)


def keep(run_folder: Path, step: int, save: Save) -> str:
    """Returns the folder's name. It has that name only once it is whole."""
    folder = run_folder / f"best-{step}"
    draft = folder.with_suffix(".partial")
    on_rank_zero(lambda: [shutil.rmtree(each, ignore_errors=True) for each in (draft, folder)])
    save(draft)
    Ranks().wait()
    on_rank_zero(lambda: draft.rename(folder))
    return folder.name


def delete_all_but(run_folder: Path, wanted: Collection[str | None]) -> None:
    def delete() -> None:
        for folder in run_folder.glob("best-*"):
            if is_ours(folder.name) and folder.name not in wanted:
                shutil.rmtree(folder)

    on_rank_zero(delete)


def is_ours(name: str | None) -> bool:
    return bool(name and _OUR_FOLDER.fullmatch(name))


def _lead(one: Evaluation, other: Evaluation) -> float:
    return paired_change(other.scores(SECOND_JUDGE), one.scores(SECOND_JUDGE)).value or 0.0
