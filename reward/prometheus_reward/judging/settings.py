"""The settings that decide a judgment, and a model's own defaults for them in `judge.json`."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

import orjson

from prometheus_reward.engines import model_file
from prometheus_reward.errors import InputError

Layout = Literal["published", "response-last"]

DEFAULT_JUDGE = "prometheus-eval/prometheus-7b-v2.0"
FORMAT_VERSION = 1
MAX_FEEDBACKS = 64


@dataclass(frozen=True)
class Settings:
    feedbacks: int = 3
    """How many critiques to sample and read after. With 0, a judgment is one forward pass."""
    layout: Layout = "published"
    """The order of the prompt's sections."""
    max_length: int = 4096
    """The budget in tokens for prompt, critique and verdict. Prometheus 2 was trained at 4,096."""
    max_feedback_tokens: int = 1024
    """The longest critique."""

    def __post_init__(self) -> None:
        if type(self.feedbacks) is not int or not 0 <= self.feedbacks <= MAX_FEEDBACKS:
            raise InputError(f"`feedbacks` must be a whole number from 0 to {MAX_FEEDBACKS}, not {self.feedbacks!r}.")
        if self.layout not in get_args(Layout):
            raise InputError(f"`layout` must be 'published' or 'response-last', not {self.layout!r}.")
        for name in ("max_length", "max_feedback_tokens"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise InputError(f"`{name}` must be a positive whole number, not {value!r}.")


def model_defaults(model: str) -> dict[str, Any]:
    """The settings in the model's `judge.json`, if it has one. Other keys there are the model's own notes."""
    path = model_file(model, "judge.json")
    return {} if path is None else _read(path)


def write_defaults(folder: Path, settings: Settings, **notes: Any) -> None:
    content = {"version": FORMAT_VERSION, **vars(settings), **notes}
    (folder / "judge.json").write_bytes(orjson.dumps(content, option=orjson.OPT_INDENT_2))


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict):
            raise InputError("it must hold a JSON object.")
        if stored.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError("a newer prometheus-reward wrote it. Upgrade.")
        known = {field.name: stored[field.name] for field in fields(Settings) if field.name in stored}
        Settings(**known)
    except ValueError as error:
        raise InputError(f"Can't use {path}: {error}") from error
    return known
