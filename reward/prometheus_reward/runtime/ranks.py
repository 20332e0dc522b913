"""Exchanging values between the ranks of a training run, without importing torch where nobody has."""

import sys
from collections.abc import Callable
from typing import Any

from prometheus_reward.errors import InputError, JudgeError


class Ranks:
    """This process's place among those that train together; alone where `together` is false."""

    def __init__(self, together: bool = True) -> None:
        distributed: Any = sys.modules.get("torch.distributed")
        active = together and distributed is not None and distributed.is_available() and distributed.is_initialized()
        self._distributed = distributed
        self.rank: int = distributed.get_rank() if active else 0
        self.size: int = distributed.get_world_size() if active else 1

    def share[T](self, items: list[T]) -> list[T]:
        """This rank's part, such that `gather` gives the whole again."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def wait(self) -> None:
        self._exchange(None)

    def gather[T](self, own: list[T]) -> list[T]:
        """Every rank's list, joined in rank order."""
        return [item for part in self._exchange(own) for item in part]

    def gather_from[T](self, work: Callable[[], list[T] | None]) -> list[T]:
        """The same for what `work` returns. If it fails on one rank it fails on all, so that none is left waiting."""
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
