"""A run may be started again with another length, unless that would undo work or do none."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_reward import InputError

logger = logging.getLogger(__name__)

KEYS = ("max_steps", "num_train_epochs", "rounds")
ROUND_DONE_FILE = "done"
_ELSEWHERE = "choose another `output_dir`"
_PROGRESS_IN_TRAINER_STATE = {"max_steps": "global_step", "num_train_epochs": "epoch"}


@dataclass(frozen=True)
class Length:
    """How long one trainer trains, by the key that decides it."""

    key: str
    value: float

    @staticmethod
    def of(recipe: dict[str, Any]) -> "Length":
        key = "max_steps" if recipe.get("max_steps", -1) > 0 else "num_train_epochs"
        return Length(key, recipe.get(key, 0))


def round_folder(folder: Path, number: int) -> Path:
    return folder / f"round-{number}"


def rounds_done(folder: Path) -> int:
    return len(list(folder.glob(f"round-*/{ROUND_DONE_FILE}")))


def last_checkpoint(folder: Path) -> str | None:
    """The newest checkpoint that was saved in full. A trainer writes its state file last."""
    complete = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json") if state.stat().st_size > 0]
    if not complete:
        return None
    return str(max(complete, key=lambda checkpoint: int(checkpoint.name.rpartition("-")[2])))


def check_change(folder: Path, old: Length, new: Length, rounds: int, finished: bool) -> None:
    """`rounds` is 0 for a run that trains once."""
    done = rounds_done(folder)
    if rounds < done:
        raise InputError(f"{folder} holds {done} finished rounds. Set `rounds` to {done} or more, or {_ELSEWHERE}.")
    if not rounds:
        _check_not_behind(folder, old, new, finished)
        return
    if not done and (_has_model(folder) or last_checkpoint(folder)):
        raise InputError(f"{folder} holds a run on the dataset's own pairs. Leave `rounds` out, or {_ELSEWHERE}.")
    if new == old:
        return
    if rounds == done:
        raise InputError(
            f"Every round in {folder} has finished, so another `{new.key}` would train nothing. "
            f"Raise `rounds`, or {_ELSEWHERE}."
        )
    _check_not_behind(round_folder(folder, done + 1), old, new, finished=False)
    if done:
        logger.warning("Finished rounds aren't trained again, so the new `%s` holds from round %d.", new.key, done + 1)


def _check_not_behind(folder: Path, old: Length, new: Length, finished: bool) -> None:
    same_key = new.key == old.key
    if same_key and new.value >= old.value:
        return
    checkpoint = last_checkpoint(folder)
    if finished and same_key:
        is_behind = True
    elif checkpoint:
        state = json.loads((Path(checkpoint) / "trainer_state.json").read_bytes())
        is_behind = new.value <= state[_PROGRESS_IN_TRAINER_STATE[new.key]]
    else:
        is_behind = _has_model(folder)
    if is_behind:
        raise InputError(
            f"{folder} holds work that a run with `{new.key}` {new.value:g} would overwrite. "
            f"Set `{old.key}` back to {old.value:g}, or {_ELSEWHERE}."
        )


def _has_model(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))
