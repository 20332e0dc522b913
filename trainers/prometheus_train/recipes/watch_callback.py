"""What all callbacks that watch a trainer share."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from prometheus_train.online import Rollout
from prometheus_train.watch import Sample, Watch

MOST_EVALUATIONS = 10
"""In a run that doesn't say when to evaluate."""


class WatchCallback(TrainerCallback):
    """For our online trainers. It tells the watch of their start, their logs and their checkpoints."""

    def __init__(self, trainer: Any, watch: Watch) -> None:
        self._trainer, self._watch = trainer, watch

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.resume(state.global_step)
        self.on_log(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.training_logged(state.log_history, f"At step {state.global_step:,} of {state.max_steps:,}.")

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watch.checkpoint_saved(state.global_step)

    @contextmanager
    def _rng_restored(self) -> Iterator[None]:
        """So that watching doesn't change what is trained. A user's reward function may draw from any of them."""
        devices = {self._trainer.args.device, *(weight.device for weight in self._trainer.model.parameters())}
        of_python, of_numpy = random.getstate(), np.random.get_state()
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            yield
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def samples_of(rollout: Rollout) -> list[Sample]:
    rows = zip(rollout.rows, rollout.sampled.rows, rollout.generated.completion_ids, strict=True)
    return [Sample(dict(row), each.completion, each.answer, list(tokens)) for row, each, tokens in rows]
