"""A run's output folder, in which the same recipe resumes or trains for longer, and another recipe is refused."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_reward import InputError
from prometheus_reward.prompts import is_layout_file
from prometheus_reward.runtime import Ranks, digest, on_rank_zero, write_json
from prometheus_train.schedule import ScheduleCallback
from prometheus_train.watch import HISTORY_FOLDER, REPORT_FILE

logger = logging.getLogger(__name__)

ROUND_DONE_FILE = "done"
_RECIPE_FILE = "recipe.json"
_FINISHED_FILE = "finished"
# For each release, a key that its recipes lack. The key is never added to such a run, so its absence dates the run.
_KEY_ADDED_AFTER = {"0.1.0": "discount_appeals", "0.2.0": "negative_points"}
# Keys that begin like this may change between two starts of one run, and are not recorded.
_UNRECORDED_PREFIXES = (
    *("judge_url", "judge_timeout", "judge_deadline", "judge_device", "teacher_url", "max_failure_rate"),
    *("resume_", "output_dir", "run_name", "report_to", "disable_tqdm"),
    *("log", "save_", "eval_", "hub_", "push_to_hub", "local_rank", "vllm_server", "vllm_group", "ddp_timeout"),
    *("second_", "watch_"),
)
# These keys are recorded, and may change as far as `_check_new_length` allows.
_LENGTH_KEYS = ("max_steps", "num_train_epochs", "rounds")
_PROGRESS_IN_TRAINER_STATE = {"max_steps": "global_step", "num_train_epochs": "epoch"}
_ELSEWHERE = "choose another `output_dir`"


def claim(folder: Path, *settings: Any, content: object, rounds: int = 0) -> bool:
    """Record the recipe in `folder`, and return whether there is work left. Raise if the folder holds another run.

    `settings` are the recipe's dataclasses. `content` is what its paths stand for, such as the rows and the rubric.
    `rounds` is the number of rounds, or 0 for a run that trains once.
    """
    values = {key.name: getattr(group, key.name) for group in settings for key in dataclasses.fields(group) if key.init}
    checkpoint = values.get("resume_from_checkpoint")
    if checkpoint and not (Path(checkpoint) / "trainer_state.json").exists():
        raise InputError(
            f"{checkpoint} is no checkpoint. Leave `resume_from_checkpoint` out to carry on from the last."
        )
    recipe = _recipe_to_record(values, content)
    return on_rank_zero(lambda: _claim(folder, recipe, rounds, checkpoint_named=bool(checkpoint)))


def recorded_recipe(folder: Path) -> dict[str, Any]:
    """Return the recipe of the work in `folder`, or an empty dict if there is none. Every rank must call it."""

    def read() -> dict[str, Any]:
        recipe_file = folder / _RECIPE_FILE
        return json.loads(recipe_file.read_bytes()) if recipe_file.exists() and _holds_work(folder) else {}

    return on_rank_zero(read)


def began_by(folder: Path, release: str) -> bool:
    """Return whether the folder holds a run that `release` or an earlier one began."""
    recipe = recorded_recipe(folder)
    return bool(recipe) and _KEY_ADDED_AFTER[release] not in recipe


def finish(folder: Path) -> None:
    if Ranks().rank == 0:
        (folder / _FINISHED_FILE).touch()


def train(trainer: Any) -> None:
    """Train, resuming from the checkpoint that the recipe names, or else from the last in the trainer's folder."""
    trainer.add_callback(ScheduleCallback)
    trainer.train(trainer.args.resume_from_checkpoint or last_checkpoint(Path(trainer.args.output_dir)))


def last_checkpoint(folder: Path) -> str | None:
    """Return the newest checkpoint that was saved in full. A trainer writes its state file last."""
    complete = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json") if state.stat().st_size > 0]
    if not complete:
        return None
    return str(max(complete, key=lambda checkpoint: int(checkpoint.name.rpartition("-")[2])))


def round_folder(folder: Path, number: int) -> Path:
    return folder / f"round-{number}"


def rounds_done(folder: Path) -> int:
    return len(list(folder.glob(f"round-*/{ROUND_DONE_FILE}")))


def _recipe_to_record(values: dict[str, Any], content: object) -> dict[str, Any]:
    recipe = {
        key: value
        for key, value in values.items()
        if isinstance(value, str | float | int | list | dict | None) and not key.startswith(_UNRECORDED_PREFIXES)
    }
    recipe["dataset or rubric"] = digest(json.dumps(content, default=repr).encode()).hex()
    if is_layout_file(values.get("layout")):
        recipe["layout file"] = digest(Path(values["layout"]).expanduser().read_bytes()).hex()
    # A round trip through JSON makes it compare equal to what an earlier start recorded.
    return json.loads(json.dumps(recipe, default=str))


def _claim(folder: Path, recipe: dict[str, Any], rounds: int, checkpoint_named: bool) -> bool:
    recipe_file, finished_file = folder / _RECIPE_FILE, folder / _FINISHED_FILE
    if _holds_work(folder):
        recorded = json.loads(recipe_file.read_bytes()) if recipe_file.exists() else None
        if not checkpoint_named:  # Naming a checkpoint is the way to carry on with a change.
            _check_same_run(folder, recorded, recipe)
        if recorded:
            for key in _KEY_ADDED_AFTER.values():
                if key not in recorded:
                    recipe.pop(key, None)
            old, new, finished = _Length.of(recorded), _Length.of(recipe), finished_file.exists()
            _check_new_length(folder, old, new, rounds, finished)
            # Training resumes from a named checkpoint even in a finished run, but a finished round stays as it is.
            trains_again = checkpoint_named and not rounds
            if finished and new == old and rounds == rounds_done(folder) and not trains_again:
                logger.info("The run in %s has finished already.", folder)
                return False
    folder.mkdir(parents=True, exist_ok=True)
    finished_file.unlink(missing_ok=True)
    write_json(recipe_file, recipe)
    return True


def _check_same_run(folder: Path, recorded: dict[str, Any] | None, recipe: dict[str, Any]) -> None:
    if recorded is None:
        raise InputError(f"{folder} holds files that aren't from this run. Choose another `output_dir`.")
    # A key that only one side has was added or removed by another release, and is no change.
    changed = [key for key in recipe if key in recorded and recorded[key] != recipe[key]]
    if conflicts := [key for key in changed if key not in _LENGTH_KEYS]:
        raise InputError(
            f"{folder} holds a run with another {', '.join(conflicts)}. Choose another `output_dir`, or name a "
            "checkpoint in `resume_from_checkpoint` to carry on with the change."
        )


@dataclass(frozen=True)
class _Length:
    """How long one trainer trains: `max_steps` or `num_train_epochs`, whichever decides it, and its value."""

    key: str
    value: float

    @staticmethod
    def of(recipe: dict[str, Any]) -> "_Length":
        key = "max_steps" if recipe.get("max_steps", -1) > 0 else "num_train_epochs"
        return _Length(key, recipe.get(key, 0))


def _check_new_length(folder: Path, old: _Length, new: _Length, rounds: int, finished: bool) -> None:
    """Raise if the new length or number of rounds doesn't fit the work done. `rounds` is 0 if a run trains once."""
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


def _check_not_behind(folder: Path, old: _Length, new: _Length, finished: bool) -> None:
    """Raise if a run of the new length would overwrite work that has gone further."""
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


def _holds_work(folder: Path) -> bool:
    """Return whether the folder has more than the logs, recipes and report that a launcher or failed start leaves."""
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    ours = (_RECIPE_FILE, REPORT_FILE, HISTORY_FOLDER) if (folder / _RECIPE_FILE).exists() else ()
    return any(path.parts[0] not in ours and path.suffix not in (".log", ".yaml") for path in files)
