"""Attention for packed tokens whose keys and values lie in one shared pool.

transformers calls `_pooled_attention` in place of its own function, and that follows the pass's `Plan`. The arithmetic
is in `flash.py` for 16-bit models on recent GPUs, and in `sdpa.py` for all others.

Shapes:
    pool        [layers, slots, key or value, key heads, head size]
    query       [tokens, heads, head size], and so is attention's output
    key_value   [tokens, key or value, key heads, head size]
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

NAME = "prometheus_pooled"


class Layer(NamedTuple):
    number: int
    scale: float
    window: int | None
    """How many tokens a query sees, its own included, if the layer has a sliding window."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    node: int
    """Where it ends in the prefix tree."""
    slots: list[int]
    start: int
    """The first token to compute. The pool has those before it."""

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.start


class Attention(Protocol):
    """Knows which of the pool's slots each token of a pass sees."""

    def attend(self, layer: Layer, query: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Plan:
    """What one forward pass writes to the pool and reads from it."""

    pool: Tensor
    new_slots: Tensor
    attention: Attention

    def store_and_attend(self, layer: Layer, query: Tensor, key_value: Tensor) -> Tensor:
        self.pool[layer.number].index_copy_(0, self.new_slots, key_value)
        return self.attention.attend(layer, query)


def _pooled_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, plan: Plan, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    """transformers passes tensors of [1, heads, tokens, head size]."""
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    layer = Layer(module.layer_idx, scaling, options.get("sliding_window"))
    return plan.store_and_attend(layer, query, torch.stack([key, value], dim=1))[None], None


AttentionInterface.register(NAME, _pooled_attention)
