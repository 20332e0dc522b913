"""Exchanging values between the ranks of a training run. It never imports torch, and uses it only if it is loaded."""

import sys
from collections.abc import Callable
from typing import Any

from prometheus_reward.errors import InputError, JudgeError


class Ranks:
    """This process's rank among those that train together. With `together=False`, it acts as the only one."""

    def __init__(self, together: bool = True) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        active = together and distributed is not None and distributed.is_available() and distributed.is_initialized()
        self._distributed = distributed
        self.rank: int = distributed.get_rank() if active else 0
        self.size: int = distributed.get_world_size() if active else 1

    def share[T](self, items: list[T]) -> list[T]:
        """Return this rank's part of the items, such that `gather` gives the whole list again."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def wait(self) -> None:
        self._exchange(None)

    def gather[T](self, own: list[T]) -> list[T]:
        """Return every rank's list, joined in rank order."""
        return [item for part in self._exchange(own) for item in part]

    def gather_from[T](self, work: Callable[[], list[T] | None]) -> list[T]:
        """Gather what `work` returns on each rank. If it fails on one it fails on all, so that none is left waiting."""
        own: list[T] | Exception
        try:
            own = work() or []
        except (JudgeError, InputError, OSError) as error:
            own = error
        parts = self._exchange(own)
        for part in parts:
            if isinstance(part, Exception):
                raise part
        return [item for part in parts for item in part]

    def _exchange(self, own: Any) -> list[Any]:
        parts = [own] * self.size
        if self.size > 1:
            self._distributed.all_gather_object(parts, own)
        return parts


def on_rank_zero[T](work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give every rank its result or its error. Every rank must call it."""
    ranks = Ranks()
    [result] = ranks.gather_from(lambda: [work()] if ranks.rank == 0 else [])
    return result
