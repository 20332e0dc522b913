"""Giving each checkpoint of a judge its `judge.json`."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from prometheus_reward.backends import Settings, write_defaults


class DefaultsCallback(TrainerCallback):
    """Without that file a checkpoint would be prompted as its base model is, and not as it was trained."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            write_defaults(Path(args.output_dir) / f"checkpoint-{state.global_step}", self._settings)
