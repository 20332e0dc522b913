"""A run's output folder: started again, the same recipe carries on, and another recipe is kept out."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from prometheus_reward.errors import InputError
from prometheus_reward.ranks import Ranks

_RECIPE = "recipe.json"
# What may change between two starts of one run.
_FREE_PREFIXES = (
    *("judge_url", "judge_timeout", "judge_deadline", "judge_device", "teacher_url", "max_failure_rate"),
    *("max_steps", "num_train_epochs", "rounds", "resume_", "output_dir", "run_name", "report_to", "disable_tqdm"),
    *("log", "save_", "eval_", "hub_", "push_to_hub", "local_rank", "vllm_server", "vllm_group", "ddp_timeout"),
)


def claim(folder: Path, *settings: Any, anyway: bool = False) -> None:
    """Record the recipe in `folder`, unless the folder holds the work of another."""
    values = {
        field.name: getattr(each, field.name)
        for each in settings
        for field in dataclasses.fields(each)
        if field.init and not field.name.startswith(_FREE_PREFIXES)
    }
    recipe = {key: value for key, value in values.items() if isinstance(value, str | float | int | list | dict | None)}
    text = json.dumps(recipe, default=str, indent=1)
    ranks = Ranks()
    ranks.gather_from(lambda: _claim(folder, text, anyway) if ranks.rank == 0 else None)


def _claim(folder: Path, text: str, anyway: bool) -> None:
    path = folder / _RECIPE
    work = any(
        each.name != _RECIPE and each.suffix not in (".log", ".yaml") for each in folder.rglob("*") if each.is_file()
    )
    if work and not anyway:
        if not path.exists():
            raise InputError(f"{folder} holds files that aren't from this run. Choose another `output_dir`.")
        before, now = json.loads(path.read_text()), json.loads(text)
        if changed := [key for key in now if before.get(key, now[key]) != now[key]]:
            raise InputError(
                f"{folder} holds a run with another {', '.join(changed)}. Choose another `output_dir`, or name a "
                "checkpoint in `resume_from_checkpoint` to carry on with the change."
            )
    folder.mkdir(parents=True, exist_ok=True)
    write_json(path, json.loads(text))


def last_checkpoint(folder: Path) -> str | None:
    """The newest that is whole: a trainer writes its state last."""
    whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json") if state.stat().st_size]
    return str(max(whole, key=lambda path: int(path.name.rpartition("-")[2]))) if whole else None


def write_json(path: Path, content: Any) -> None:
    """Whole or not at all."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps(content, indent=1, ensure_ascii=False, default=str), encoding="utf-8")
    draft.replace(path)
