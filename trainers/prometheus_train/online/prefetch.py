"""`rollouts_ahead`: the next rollout is sampled early, so that the judge works on it while the policy trains."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import send_to_device

from prometheus_reward.runtime import Ranks, digest
from prometheus_train.internals import Generated, OnlineHooks
from prometheus_train.online.rollouts import Rollout, read_completions

_KEYS_THAT_AFFECT_SAMPLING = (
    *("max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
    *("chat_template_kwargs", "use_vllm", "pad_to_multiple_of", "mask_truncated_completions"),
)


@dataclass(eq=False)
class PrefetchedRollout(Rollout):
    number: int = 0
    """Rollouts are counted from 0, through all epochs."""
    origin: str = ""
    """A digest of the rows and the settings that it was sampled from."""


class Prefetcher:
    """Holds the rollout that the policy will train on next, and finds its rows before the trainer reaches them."""

    def __init__(self, trainer: OnlineHooks) -> None:
        self.is_on = bool(getattr(trainer.args, "rollouts_ahead", 0))  # TRL's own config has no such key.
        self.waiting: PrefetchedRollout | None = None
        self._trainer = trainer
        self._rows_by_rollout = self._rows_from_start()
        self._next_number = 0

    def current(self, rows: list[Any]) -> Rollout:
        """Return the rollout to train on now. Unless it was prefetched, it is a new one of `rows`."""
        if self.waiting and self.waiting.number == self._current_number:
            return self.waiting
        return Rollout(rows)

    def upcoming(self) -> Rollout:
        """Return the rollout after the current one, which from now on is the one that is waiting."""
        number = self._current_number + 1
        if not self.waiting or self.waiting.number != number:
            self.waiting = self._unsampled(number)
        return self.waiting

    @property
    def has_another_rollout(self) -> bool:
        """Whether the run goes on after the current rollout."""
        trainer = self._trainer
        done, accumulation = trainer.progress.micro_batches_done, trainer.args.gradient_accumulation_steps
        left_in_run = (trainer.state.max_steps - trainer.state.global_step) * accumulation - done % accumulation
        in_a_rollout = micro_batches_in_a_rollout(trainer.args)
        return left_in_run > in_a_rollout - done % in_a_rollout

    def state(self) -> list[Any] | None:
        """Return what a checkpoint keeps. The policy that sampled the waiting rollout is gone after the next update."""
        if (rollout := self.waiting) is None:
            return None
        return [rollout.number, rollout.origin, tuple(rollout.generated), rollout.old_policy]

    def restore(self, state: list[Any]) -> None:
        """Take up the rollout from a checkpoint, unless the run has other rows or settings now."""
        number, origin, generated, old_policy = state
        trainer, rollout = self._trainer, self._unsampled(number)
        if all(Ranks().gather([origin == rollout.origin])):
            read_completions(trainer, rollout, trainer.prompts_of(rollout.rows), Generated(*generated))
            rollout.sampled.is_training = True  # The model isn't in training mode yet.
            rollout.old_policy = send_to_device(old_policy, trainer.accelerator.device)
            self.waiting = rollout

    @property
    def _current_number(self) -> int:
        return self._trainer.progress.micro_batches_done // micro_batches_in_a_rollout(self._trainer.args)

    def _unsampled(self, number: int) -> PrefetchedRollout:
        if number < self._next_number:
            self._rows_by_rollout, self._next_number = self._rows_from_start(), 0
        # A data loader draws a seed as each epoch begins. A resumed run would draw it at another point of training.
        with torch.random.fork_rng(devices=[]):
            rows = next(itertools.islice(self._rows_by_rollout, number - self._next_number, None))
        self._next_number = number + 1
        settings = [getattr(self._trainer.args, key) for key in _KEYS_THAT_AFFECT_SAMPLING]
        origin = digest(json.dumps([rows, settings], default=repr).encode()).hex()
        return PrefetchedRollout(rows, number=number, origin=origin)

    def _rows_from_start(self) -> Iterator[list[Any]]:
        """Read a second copy of the trainer's data loader, which repeats a rollout's rows for each micro-batch."""
        loader = self._trainer.get_train_dataloader()
        for epoch in itertools.count():
            loader.set_epoch(epoch)
            batches = itertools.islice(loader, 0, None, micro_batches_in_a_rollout(self._trainer.args))
            yield next(batches)  # An empty epoch raises here, where it would otherwise loop forever.
            yield from batches


def micro_batches_in_a_rollout(args: Any) -> int:
    return args.steps_per_generation * args.num_iterations
