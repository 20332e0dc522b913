"""Attention for packed tokens whose keys and values lie in one shared pool.

transformers calls `_pooled_attention` in place of its own function, and that follows the pass's `Plan`. The arithmetic
is in `flash.py` for 16-bit models on recent GPUs, and in `sdpa.py` for all others.

Shapes:
    pool        [layers, slots, key or value, key heads, head size], for the layers on one device
    query       [tokens, heads, head size], and so is attention's output
    key_value   [tokens, key or value, key heads, head size]
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor
from transformers import AttentionInterface

NAME = "prometheus_pooled"
Slots = list[int]
"""The slot of the pool that holds each token of a text."""


class Layer(NamedTuple):
    number: int
    scale: float
    window: int | None
    """How many tokens a query sees, its own included, if the layer has a sliding window."""
    softcap: float | None
    """The bound that tanh puts on the scores, if there is one."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    node: int
    """The node of the prefix tree at which the prompt ends."""
    slots: Slots
    start: int
    """The index of the first token to compute. The pool already holds those before it."""

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.start


class Attention(Protocol):
    """Computes a pass's attention, and knows which of the pool's slots each of its tokens sees."""

    def attend(self, layer: Layer, query: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class DevicePlan:
    """The part of a plan that concerns one device."""

    pool: Tensor
    new_slots: Tensor
    attention: Attention


@dataclass(frozen=True)
class Plan:
    """What one forward pass writes to the pool and reads from it."""

    places: dict[int, tuple[DevicePlan, int]]
    """For each layer's number, the plan of its device and its index in that device's pool."""

    def store_and_attend(self, layer: Layer, query: Tensor, key_value: Tensor) -> Tensor:
        on_device, index = self.places[layer.number]
        on_device.pool[index].index_copy_(0, on_device.new_slots, key_value)
        return on_device.attention.attend(layer._replace(number=index), query)


def _pooled_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, plan: Plan, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """Store the keys and values in the pool, and attend. transformers passes [1, heads, tokens, head size]."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    layer = Layer(module.layer_idx, scaling, options.get("sliding_window"), options.get("softcap"))
    return plan.store_and_attend(layer, query, torch.stack([key, value], dim=1))[None], None


AttentionInterface.register(NAME, _pooled_attention)


def to_device(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    """Copy values to a device. A copy to a GPU goes through pinned memory, so as not to wait for its queued work."""
    tensor = torch.from_numpy(np.array(values, dtype=dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
