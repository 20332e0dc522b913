"""Attention over the pool in plain torch, which works on any device and in any dtype."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from prometheus_reward.engines.local.attention import Layer, Prompt, Slots, to_device

QUERIES_A_CALL = 256  # Each block of queries skips the keys after its last one, and its mask stays small.
_MIN_LIVE_SHARE = 0.75  # Finished prompts stay in a batch until fewer are live, since dropping them copies the rest.


class SdpaPrefill:
    """Each prompt's new tokens attend to its earlier tokens and to each other, in calls of their own."""

    def __init__(self, pool: Tensor, prompts: Sequence[Prompt]) -> None:
        self._pool = pool
        self._new_tokens = [prompt.new_tokens for prompt in prompts]
        self._slots = [to_device(prompt.slots, pool.device) for prompt in prompts]
        self._longest = max(len(prompt.slots) for prompt in prompts)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window)
        outputs = []
        for own_query, slots in zip(query.split(self._new_tokens), self._slots, strict=True):
            key_value = self._pool[layer.number].index_select(0, slots).permute(1, 2, 0, 3)
            seen = len(slots) - len(own_query)
            for block in own_query.split(QUERIES_A_CALL):
                seen += len(block)
                outputs.append(self._attend_block(layer, block, key_value[:, :, :seen]))
        return torch.cat(outputs)

    def _attend_block(self, layer: Layer, query: Tensor, key_value: Tensor) -> Tensor:
        mask = self._masks[layer.window][-len(query) :, -key_value.size(2) :]
        if layer.softcap is not None:
            return _attend_in_parts(layer, query, [key_value[:, :, None]], mask)
        keys, values = key_value[:, None]
        query, mask = query.transpose(0, 1)[None], mask.contiguous()
        output = scaled_dot_product_attention(query, keys, values, mask, scale=layer.scale, enable_gqa=True)
        return output[0].transpose(0, 1)

    def _mask(self, window: int | None) -> Tensor:
        """Return the mask for the last block of the longest prompt. Any other block's is its lower right corner."""
        positions = torch.arange(self._longest, device=self._pool.device)
        distance = positions[-QUERIES_A_CALL:, None] - positions
        return _additive((distance >= 0) & (distance < (window or self._longest)), self._pool.dtype)


class SdpaDecode:
    """Attention for each live sample's new token, in a grid with a row for each prompt and a column for each sample.

    The keys come in three parts, so that each is read once: the opening that all prompts share, the rest of each
    prompt, and what each sample has written. Only the last part is gathered from the pool at every step.
    """

    def __init__(self, pool: Tensor, prompts: Sequence[Slots]) -> None:
        self._pool = pool
        self._lengths = np.array([len(prompt) for prompt in prompts])
        # Padding repeats the prompt's own slots. Any other might hold a NaN, which spreads even if masked.
        width = self._lengths.max()
        self._prompt_slots = np.array([np.resize(prompt, width) for prompt in prompts])
        self._copy_prompts(np.arange(len(prompts)))

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64]) -> None:
        """Set up a step, given each live sample's prompt (in rising order) and the slots of what it has written."""
        live_prompts = np.unique(prompt_of)
        if len(live_prompts) < _MIN_LIVE_SHARE * len(self._rows):
            self._copy_prompts(live_prompts)
        column_of = np.arange(len(prompt_of)) - np.searchsorted(prompt_of, prompt_of)
        self._columns, self._written = int(column_of.max()) + 1, own_slots.shape[1]
        places = np.searchsorted(self._rows, prompt_of) * self._columns + column_of
        grid = np.tile(own_slots[0], (len(self._rows) * self._columns, 1))  # Nothing is read from the empty places.
        grid[places] = own_slots
        self._places, self._own = to_device(places, self._pool.device), self._addresses(grid)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self._mask(layer.window)
        mask = self._masks[layer.window]
        parts = [*self._prompt_parts[layer.number], _gather(self._pool[layer.number], self._own)]
        if len(query) == len(mask):
            return _attend_in_parts(layer, query, parts, mask)
        grid = query.new_zeros(len(mask), *query.shape[1:]).index_copy_(0, self._places, query)
        return _attend_in_parts(layer, grid, parts, mask).index_select(0, self._places)

    def _copy_prompts(self, rows: NDArray[np.int64]) -> None:
        lengths = self._lengths[rows]
        slots = self._prompt_slots[rows, : lengths.max()]
        shared = np.logical_and.accumulate((slots == slots[0]).all(axis=0)).sum()
        parts = [self._addresses(part) for part in (slots[:1, :shared], slots[:, shared:]) if part.size]
        self._prompt_parts: list[list[Tensor]] = []  # Free the old copies first.
        self._prompt_parts = [[_gather(layer, part) for part in parts] for layer in self._pool]
        self._rows = rows
        # Positions count from the prompt's end: its tokens are negative, and a sample's own start at 0.
        self._prompt_positions = np.arange(lengths.max()) - lengths[:, None]

    def _addresses(self, slots: NDArray[np.int64]) -> Tensor:
        """Return the indices of the slots' vectors in a flattened layer, as [key or value, key heads, *slots.shape]."""
        vectors = 2 * self._pool.size(3)
        within_slot = torch.arange(vectors, device=self._pool.device).view(2, -1, 1, 1)
        return to_device(slots * vectors, self._pool.device) + within_slot

    def _mask(self, window: int | None) -> Tensor:
        """Return the additive mask, as [places in the grid, keys]."""
        earliest = -np.inf if window is None else self._written - window
        sees_prompt = (earliest <= self._prompt_positions) & (self._prompt_positions < 0)
        sees_own = np.tile(earliest <= np.arange(self._written), (len(self._rows), 1))
        sees = np.hstack([sees_prompt, sees_own]).repeat(self._columns, axis=0)
        return _additive(to_device(sees, self._pool.device, bool), torch.float32)


def _gather(pool_layer: Tensor, addresses: Tensor) -> Tensor:
    return pool_layer.flatten(0, 2).index_select(0, addresses.flatten()).unflatten(0, addresses.shape)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


def _attend_in_parts(layer: Layer, query: Tensor, parts: Sequence[Tensor], mask: Tensor) -> Tensor:
    """Attend in float32 to the keys of all parts, in their order. `mask` is [tokens, all the keys].

    A part is [key or value, key heads, groups, keys, head size]. The tokens are divided evenly among its groups.
    """
    tokens, _, size = query.shape
    key_heads = parts[0].size(1)
    # The heads that share a key head become extra queries, so the keys are read once and never repeated.
    folded = (query.float() * layer.scale).view(tokens, key_heads, -1, size).transpose(0, 1).contiguous()
    keys, values = zip(*(part.float().flatten(1, 2) for part in parts), strict=True)
    by_part = [torch.bmm(folded.view(len(each), -1, size), each.mT) for each in keys]
    scores = torch.cat([each.view(*folded.shape[:3], -1) for each in by_part], dim=3)
    if layer.softcap is not None:
        scores = (scores / layer.softcap).tanh() * layer.softcap
    weights = scores.add_(mask[:, None]).softmax(3).split([each.size(1) for each in keys], dim=3)
    output = torch.zeros_like(folded)
    for part_weights, each in zip(weights, values, strict=True):
        output.view(len(each), -1, size).baddbmm_(part_weights.view(len(each), -1, each.size(1)), each)
    return output.transpose(0, 1).reshape(query.shape).to(query.dtype)
