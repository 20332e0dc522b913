"""Attention over the pool by `scaled_dot_product_attention`, which works on any device and in any dtype."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from prometheus_reward.engines.local.attention import Layer, Prompt
from prometheus_reward.engines.local.transfer import to_device

QUERIES_A_CALL = 2048  # A mask for all of a long prompt's queries would grow with the square of its length.


class Prefill:
    """Each prompt's new tokens attend to its earlier tokens and to each other, in a call of their own."""

    def __init__(self, pool: Tensor, prompts: Sequence[Prompt]) -> None:
        self._pool = pool
        self._new_tokens = [prompt.new_tokens for prompt in prompts]
        self._slots = [to_device(prompt.slots, pool.device) for prompt in prompts]

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        outputs = []
        for own_query, slots in zip(query.split(self._new_tokens), self._slots, strict=True):
            seen = len(slots) - len(own_query)
            for block in own_query.split(QUERIES_A_CALL):
                seen += len(block)
                outputs.append(self._attend_one(layer, block, slots[:seen]))
        return torch.cat(outputs)

    def _attend_one(self, layer: Layer, query: Tensor, slots: Tensor) -> Tensor:
        keys, values = self._pool[layer.number].index_select(0, slots).permute(1, 2, 0, 3)[:, None]
        new, total = len(query), len(slots)
        mask: Tensor = causal_lower_right(new, total)
        if layer.window is not None and total > layer.window:
            known = total - new
            mask = query.new_ones(new, total, dtype=torch.bool).tril(known).triu(known - layer.window + 1)
        query = query.transpose(0, 1)[None]
        output = scaled_dot_product_attention(query, keys, values, mask, scale=layer.scale, enable_gqa=True)
        return output[0].transpose(0, 1)


class Decode:
    """One new token for each live sample, in a padded batch with a row for each prompt.

    A row's keys are the prompt's and then each of its samples' own. A mask hides the samples from each other.
    """

    def __init__(self, pool: Tensor, prompts: Sequence[Prompt]) -> None:
        self._pool = pool
        self._lengths = np.array([len(prompt.slots) for prompt in prompts])
        # Padding repeats the prompt's own slots. Any other might hold a NaN, which spreads even if masked.
        width = self._lengths.max()
        self._prompt_slots = np.array([np.resize(prompt.slots, width) for prompt in prompts])
        self._live = 0

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64]) -> None:
        """Set up a step, given each live sample's prompt (in rising order) and the slots of what it has written."""
        if len(prompt_of) != self._live:
            self._arrange(prompt_of)
        self._written = own_slots.shape[1]
        own = self._shared[:, :1].repeat(self._columns, axis=0).repeat(self._written, axis=1)
        own[self._host_places] = own_slots
        self._slots = to_device(np.hstack([self._shared, own.reshape(len(self._shared), -1)]), self._pool.device)
        self._masks: dict[int | None, Tensor] = {}

    def _arrange(self, prompt_of: NDArray[np.int64]) -> None:
        """Give the live samples their places in a grid of [prompts, samples]. Finished prompts leave it."""
        live_prompts, first_sample, row_of = np.unique(prompt_of, return_index=True, return_inverse=True)
        column_of = np.arange(len(prompt_of)) - first_sample[row_of]
        self._live, self._columns = len(prompt_of), int(column_of.max()) + 1
        self._host_places = row_of * self._columns + column_of
        self._places = to_device(self._host_places, self._pool.device)
        lengths = self._lengths[live_prompts]
        self._shared = self._prompt_slots[live_prompts, : lengths.max()]
        # Positions count from the prompt's end: its tokens are negative, and a sample's own start at 0.
        self._prompt_positions = np.arange(lengths.max()) - lengths[:, None]

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        rows, columns = len(self._slots), self._columns
        _, heads, size = query.shape
        key_heads = self._pool.size(3)
        key_values = self._pool[layer.number].index_select(0, self._slots.flatten())
        keys, values = key_values.unflatten(0, self._slots.shape).permute(2, 0, 3, 1, 4)
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window).repeat_interleave(heads // key_heads, dim=1)[:, None]

        grid = query.new_zeros(rows * columns, heads, size).index_copy_(0, self._places, query)
        # The heads that share a key head become extra queries, so the keys are read once and never repeated.
        folded = grid.view(rows, columns, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
        output = scaled_dot_product_attention(folded, keys, values, self._masks[layer.window], scale=layer.scale)
        return output.unflatten(2, (columns, -1)).transpose(1, 2).reshape(grid.shape)[self._places]

    def _mask(self, window: int | None) -> Tensor:
        """[prompts, samples, keys]: whether a sample sees a key."""
        earliest = -np.inf if window is None else self._written - window
        sees_prompt = (earliest <= self._prompt_positions) & (self._prompt_positions < 0)
        sees_own = np.eye(self._columns, dtype=bool)[:, :, None] & (earliest <= np.arange(self._written))
        rows, width = sees_prompt.shape
        mask = np.empty((rows, self._columns, self._slots.size(1)), dtype=bool)
        mask[:, :, :width] = sees_prompt[:, None]
        mask[:, :, width:] = sees_own.reshape(self._columns, -1)
        return to_device(mask, self._pool.device, bool)
