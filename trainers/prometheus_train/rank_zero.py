"""Decisions that all ranks must take alike, although their views of the disk may differ."""

from collections.abc import Callable

from prometheus_reward.runtime import Ranks


def on_rank_zero[T](work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give every rank its result or its error. Every rank must call it."""
    ranks = Ranks()
    [result] = ranks.gather_from(lambda: [work()] if ranks.rank == 0 else [])
    return result
