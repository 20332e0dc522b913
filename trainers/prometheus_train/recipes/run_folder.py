"""A run's output folder: started again, the same recipe carries on, and another recipe is kept out."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from prometheus_reward import InputError
from prometheus_reward.runtime import Ranks, digest, write_json

logger = logging.getLogger(__name__)
_RECIPE, _FINISHED = "recipe.json", "finished"
# A finished run goes on if one of these is raised.
_LENGTH = ("max_steps", "num_train_epochs", "rounds")
# What may change between two starts of one run.
_FREE_PREFIXES = (
    *("judge_url", "judge_timeout", "judge_deadline", "judge_device", "teacher_url", "max_failure_rate"),
    *("resume_", "output_dir", "run_name", "report_to", "disable_tqdm"),
    *("log", "save_", "eval_", "hub_", "push_to_hub", "local_rank", "vllm_server", "vllm_group", "ddp_timeout"),
)


def claim(folder: Path, *settings: Any, content: object) -> bool:
    """Record the recipe in `folder`, unless that holds the work of another. False if the run has finished already.

    `content` is what the recipe's paths stand for, such as the rows and the rubric.
    """
    values = {f.name: getattr(each, f.name) for each in settings for f in dataclasses.fields(each) if f.init}
    recipe = {
        key: value
        for key, value in values.items()
        if isinstance(value, str | float | int | list | dict | None) and not key.startswith(_FREE_PREFIXES)
    }
    recipe["dataset or rubric"] = digest(json.dumps(content, default=repr).encode()).hex()
    named = values.get("resume_from_checkpoint")
    if named and not (Path(named) / "trainer_state.json").exists():
        raise InputError(f"{named} is no checkpoint. Leave `resume_from_checkpoint` out to carry on from the last.")
    recipe, ranks = json.loads(json.dumps(recipe, default=str)), Ranks()
    return ranks.gather_from(lambda: [_claim(folder, recipe, bool(named))] if ranks.rank == 0 else None)[0]


def finish(folder: Path) -> None:
    if Ranks().rank == 0:
        (folder / _FINISHED).touch()


def _claim(folder: Path, recipe: dict[str, Any], anyway: bool) -> bool:
    path = folder / _RECIPE
    before = json.loads(path.read_bytes()) if path.exists() else None
    changed = [key for key in recipe if before and before.get(key, recipe[key]) != recipe[key]]
    work = any(each != path and each.suffix not in (".log", ".yaml") for each in folder.rglob("*") if each.is_file())
    if work and not anyway:
        if before is None:
            raise InputError(f"{folder} holds files that aren't from this run. Choose another `output_dir`.")
        if other := [key for key in changed if key not in _LENGTH]:
            raise InputError(
                f"{folder} holds a run with another {', '.join(other)}. Choose another `output_dir`, or name a "
                "checkpoint in `resume_from_checkpoint` to carry on with the change."
            )
    if (folder / _FINISHED).exists() and not (changed or anyway):
        logger.info("The run in %s has finished already.", folder)
        return False
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _FINISHED).unlink(missing_ok=True)
    write_json(path, recipe)
    return True


def last_checkpoint(folder: Path) -> str | None:
    """The newest that is whole: a trainer writes its state last."""
    whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json") if state.stat().st_size]
    return str(max(whole, key=lambda path: int(path.name.rpartition("-")[2]))) if whole else None
