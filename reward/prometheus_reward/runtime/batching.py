"""Cutting work into batches."""

from collections.abc import Callable, Iterable, Iterator


def by_budget[T](items: Iterable[T], cost: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    """Consecutive batches that cost at most `budget`. An item that costs more goes alone."""
    batch: list[T] = []
    spent = 0
    for item in items:
        price = cost(item)
        if batch and spent + price > budget:
            yield batch
            batch, spent = [], 0
        batch.append(item)
        spent += price
    if batch:
        yield batch


def in_batches[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Consecutive batches of `size` items. The last may be shorter."""
    return by_budget(items, lambda _: 1, size)
