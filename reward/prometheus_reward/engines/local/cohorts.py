"""Decoding in cohorts: prompts whose samples have written equally much, and which need little padding together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prometheus_reward.engines.local.attention import Attention, Layer, Slots


class Decode(Attention, Protocol):
    """Attention for one cohort."""

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64]) -> None: ...


def split(lengths: Sequence[int], ages: Sequence[int], max_padding: float) -> Iterator[range]:
    """The cohorts among prompts of these lengths, whose samples have written `ages` tokens."""
    start = 0
    for newest in range(1, len(lengths)):
        together = lengths[start : newest + 1]
        if ages[newest] != ages[start] or len(together) * max(together) - sum(together) > max_padding:
            yield range(start, newest)
            start = newest
    yield range(start, len(lengths))


class Cohorts:
    """One new token for each live sample. The cohorts attend apart, and share the rest of the forward pass."""

    def __init__(
        self,
        decode: Callable[[Tensor, Sequence[Slots]], Decode],
        pool: Tensor,
        prompts: Sequence[Slots],
        cohorts: Sequence[range],
    ) -> None:
        self._cohorts = [(members, decode(pool, [prompts[i] for i in members])) for members in cohorts]

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64], written: NDArray[np.int64]) -> None:
        """Set up a step, given each live sample's prompt (in rising order) and its first `written` slots."""
        self._live: list[tuple[slice, Decode]] = []
        for prompts, decode in self._cohorts:
            start, end = np.searchsorted(prompt_of, [prompts.start, prompts.stop]).tolist()
            if start < end:
                decode.advance(prompt_of[start:end] - prompts.start, own_slots[start:end, : written[start]])
                self._live.append((slice(start, end), decode))

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        outputs = [decode.attend(layer, query[samples]) for samples, decode in self._live]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
