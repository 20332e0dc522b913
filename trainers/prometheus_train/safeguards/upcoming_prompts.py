"""The prompts of a rollout that the trainer hasn't reached yet."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch


class UpcomingPrompts:
    """Reads a second copy of the trainer's data loader, which gives each rollout's rows `repeats` times in a row."""

    def __init__(self, make_loader: Callable[[], Any], repeats: int) -> None:
        self._make_loader = make_loader
        self._repeats = repeats
        self._rollouts = self._from_start()
        self._next_number = 0

    def of_rollout(self, number: int) -> list[Any]:
        """This rank's rows. Rollouts are counted from 0, through all epochs."""
        if number < self._next_number:
            self._rollouts, self._next_number = self._from_start(), 0
        # A loader draws a seed as each epoch begins. A resumed run would draw it at another point of training.
        with torch.random.fork_rng(devices=[]):
            rows = next(itertools.islice(self._rollouts, number - self._next_number, None))
        self._next_number = number + 1
        return rows

    def _from_start(self) -> Iterator[list[Any]]:
        loader = self._make_loader()
        for epoch in itertools.count():
            loader.set_epoch(epoch)
            batches = itertools.islice(loader, 0, None, self._repeats)
            yield next(batches)  # An empty epoch raises here, where it would otherwise loop forever.
            yield from batches
