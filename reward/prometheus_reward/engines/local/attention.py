"""Attention for packed tokens whose keys and values lie in one shared pool.

transformers calls `pooled_attention` in place of its own function; the model's code is otherwise untouched.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "prometheus_pooled"
QUERIES_A_CALL = 2048  # A mask for all of a long prompt's queries would grow with the square of its length.


@dataclass(frozen=True)
class Run:
    """One sequence's new tokens, which attend to its earlier tokens and to each other."""

    start: int
    length: int
    slots: Tensor
    """The whole sequence's slots."""

    def attend(self, query: Tensor, pool: Tensor, window: int | None, scale: float) -> Tensor:
        keys, values = pool.index_select(0, self.slots).permute(1, 2, 0, 3)[:, None]
        outputs = []
        seen = len(self.slots) - self.length
        for block in query[:, :, self.start : self.start + self.length].split(QUERIES_A_CALL, dim=2):
            seen += block.size(2)
            mask = _causal_mask(block, seen, window)
            output = scaled_dot_product_attention(
                block, keys[:, :, :seen], values[:, :, :seen], mask, scale=scale, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)


def _causal_mask(query: Tensor, keys: int, window: int | None) -> Tensor:
    """For queries that stand at the last of `keys` positions."""
    queries = query.size(2)
    if window is None or keys <= window:
        return causal_lower_right(queries, keys)
    earlier = keys - queries
    return query.new_ones(queries, keys, dtype=torch.bool).tril(earlier).triu(earlier - window + 1)


@dataclass(frozen=True)
class Branches:
    """One new token for each live sample. A prompt's samples share one copy of its keys."""

    slots: Tensor
    """[prompts, keys]"""
    distance: Tensor
    """[prompts, samples, keys]: how far back each key lies, and negative where the sample doesn't see it."""
    places: Tensor
    """Each packed token's index in [prompts * samples]."""
    _masks: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, pool: Tensor, window: int | None, scale: float) -> Tensor:
        prompts, samples, _ = self.distance.shape
        _, heads, _, size = query.shape
        key_heads = pool.size(2)
        keys, values = pool.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape).permute(2, 0, 3, 1, 4)
        if window not in self._masks:
            visible = (self.distance >= 0) & (self.distance < (window or 2**30))
            self._masks[window] = visible.repeat_interleave(heads // key_heads, dim=1)[:, None]
        # The heads that share a key head become extra queries, so the keys are read once and never repeated.
        grid = query.new_zeros(prompts * samples, heads, size).index_copy_(0, self.places, query[0].transpose(0, 1))
        folded = grid.view(prompts, samples, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
        output = scaled_dot_product_attention(folded, keys, values, self._masks[window], scale=scale)
        return output.unflatten(2, (samples, -1)).transpose(1, 2).reshape(grid.shape)[self.places]


@dataclass(frozen=True)
class Plan:
    """What one forward pass writes and reads."""

    pool: Tensor
    """[layers, slots, key or value, key heads, head size]"""
    new_slots: Tensor
    parts: list[Run] | list[Branches]


def pooled_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, plan: Plan, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    pool = plan.pool[module.layer_idx]
    pool[plan.new_slots] = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    window = options.get("sliding_window")
    return torch.cat([part.attend(query, pool, window, scaling) for part in plan.parts])[None], None


AttentionInterface.register(NAME, pooled_attention)
