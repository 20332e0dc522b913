"""Decoding samples that began in different rounds. Those that have written equally much are a cohort."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prometheus_reward.engines.local.attention import Attention, Layer, Slots


class Decode(Attention, Protocol):
    """Attention for one cohort."""

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64]) -> None: ...


class Cohorts:
    """One new token for each live sample. The cohorts attend apart, and share the rest of the forward pass."""

    def __init__(
        self, decode: Callable[[Tensor, Sequence[Slots]], Decode], pool: Tensor, prompts: list[Slots], ages: list[int]
    ) -> None:
        """`ages` says how many tokens each prompt's samples have written."""
        self._cohorts: list[tuple[range, Decode]] = []
        start = 0
        for _, members in itertools.groupby(ages):
            end = start + len(list(members))
            self._cohorts.append((range(start, end), decode(pool, prompts[start:end])))
            start = end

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
