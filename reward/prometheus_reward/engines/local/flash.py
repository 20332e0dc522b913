"""Attention over the pool by FlashAttention: sequences of any lengths in one call, with no padding and no masks."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from prometheus_reward.engines.local.attention import Layer, Prompt, Slots, to_device
from prometheus_reward.private_names import flash_attention


def supports(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or torch.version.hip or not torch.backends.cuda.is_flash_attention_available():
        return False
    ampere_or_later = torch.cuda.get_device_capability(device) >= (8, 0)
    return ampere_or_later and dtype in (torch.bfloat16, torch.float16) and head_size % 8 == 0 and head_size <= 256


class FlashPrefill:
    """Each prompt's new tokens attend to its earlier tokens and to each other."""

    def __init__(self, pool: Tensor, prompts: Sequence[Prompt]) -> None:
        self._pool, self._slots = pool, _joined([each.slots for each in prompts], pool.device)
        self._spans = _Spans([each.new_tokens for each in prompts], [len(each.slots) for each in prompts], pool.device)

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        key_value = self._pool[layer.number].index_select(0, self._slots)
        output, _ = self._spans.attend(query, key_value, layer.scale, causal=True, window=layer.window)
        return output


class FlashDecode:
    """Attention for each live sample's new token.

    A prompt's samples attend to it together, so that its keys are read once. Each attends to its own tokens
    separately, and the two results are merged.
    """

    def __init__(self, pool: Tensor, prompts: Sequence[Slots]) -> None:
        self._pool = pool
        self._lengths = [len(prompt) for prompt in prompts]
        # The kernel needs keys side by side. Gathering the prompts' at every step would triple the memory traffic.
        slots = _joined(prompts, pool.device)
        self._prompt_key_values = [layer.index_select(0, slots) for layer in pool]

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64]) -> None:
        """Set up a step, given each live sample's prompt (in rising order) and the slots of what it has written."""
        self._samples_of = np.bincount(prompt_of, minlength=len(self._lengths))
        self._written = own_slots.shape[1]
        self._own_slots = to_device(own_slots.ravel(), self._pool.device)
        self._spans: dict[int | None, tuple[_Spans, _Spans | None]] = {}

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        samples, heads, size = query.shape
        key_heads = self._pool.size(3)
        group = heads // key_heads
        if layer.window not in self._spans:
            self._spans[layer.window] = self._own_and_prompt_spans(samples, group, layer.window)
        own_spans, prompt_spans = self._spans[layer.window]

        # The heads that share a key head become extra queries, so that they too read its keys once.
        folded = query.view(samples, key_heads, group, size).transpose(1, 2).reshape(-1, key_heads, size)
        own_key_value = self._pool[layer.number].index_select(0, self._own_slots)
        output, own_log_sum = own_spans.attend(folded, own_key_value, layer.scale)
        if prompt_spans is not None:
            from_prompt, log_sum = prompt_spans.attend(folded, self._prompt_key_values[layer.number], layer.scale)
            prompt_share = (log_sum - own_log_sum).sigmoid().T.unsqueeze(2)
            output = output.lerp(from_prompt, prompt_share.to(output.dtype))
        return output.view(samples, group, key_heads, size).transpose(1, 2).reshape(query.shape)

    def _own_and_prompt_spans(self, samples: int, group: int, window: int | None) -> "tuple[_Spans, _Spans | None]":
        device = self._pool.device
        own = _Spans(np.full(samples, group), np.full(samples, self._written), device, only_last=window)
        window_left = None if window is None else window - self._written
        if window_left is not None and window_left <= 0:
            return own, None
        return own, _Spans(self._samples_of * group, self._lengths, device, only_last=window_left)


class _Spans:
    """Consecutive spans of queries, each of which attends to its own span of keys."""

    def __init__(
        self, queries: ArrayLike, keys: ArrayLike, device: torch.device, *, only_last: int | None = None
    ) -> None:
        """`queries` and `keys` are the spans' lengths. With `only_last`, a span sees only that many last keys."""
        queries, keys = np.append(queries, 0), np.append(keys, 0)  # The kernel wants the end as one more start.
        seen = keys if only_last is None else keys.clip(max=only_last)
        table = to_device([queries.cumsum() - queries, keys.cumsum() - seen, seen], device, np.int32)
        self._query_starts, self._key_starts, self._key_counts = table[0], table[1], table[2, :-1]
        self._most_queries, self._most_keys = int(queries.max()), int(seen.max())

    def attend(
        self, query: Tensor, key_value: Tensor, scale: float, *, causal: bool = False, window: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and the log of each softmax's denominator as [heads, queries]."""
        keys, values = key_value.unbind(1)
        output, log_sum, *_ = flash_attention(
            query,
            keys,
            values,
            self._query_starts,
            self._key_starts,
            self._most_queries,
            self._most_keys,
            dropout_p=0.0,
            is_causal=causal,
            return_debug_mask=False,
            scale=scale,
            window_size_left=None if window is None else window - 1,
            seqused_k=self._key_counts,
        )
        return output, log_sum


def _joined(prompts: Sequence[Slots], device: torch.device) -> Tensor:
    return to_device(list(itertools.chain.from_iterable(prompts)), device)
