"""The fast runner: only tokens not seen before are computed, packed into one row without padding.

While sampling, prompts attend in cohorts: runs of similar length whose samples have written equally many tokens.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prometheus_reward.engines.local import flash, sdpa
from prometheus_reward.engines.local.architectures import caps_attention_scores
from prometheus_reward.engines.local.attention import Attention, Layer, Prompt, Slots, to_device
from prometheus_reward.engines.local.decoding import PromptGroup, Steps
from prometheus_reward.engines.local.forward import PackedModel
from prometheus_reward.engines.local.pool import ROOT, Pool, PrefixTree
from prometheus_reward.runtime import by_budget

_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 512, 16384
# The most padding in a cohort, as a share of the pool. Less padding means more kernel calls, which cost more on a GPU.
_CPU_PADDING, _GPU_PADDING = 1 / 64, 1 / 8


class PackedRunner:
    """A `Runner` that keeps keys and values in a pool, and reuses them for any prompt with the same prefix."""

    resumes = True

    def __init__(self, model: Any) -> None:
        self._device, self._pool, self._packed = model.device, Pool(model), PackedModel(model)
        has_flash = all(flash.supports(device, model.dtype, self._pool.head_size) for device in self._pool.devices)
        self._uses_flash = has_flash and not caps_attention_scores(model.config)
        self._pass_tokens = _GPU_PASS_TOKENS if self._device.type == "cuda" else _CPU_PASS_TOKENS
        self._tree = PrefixTree(0)
        self.computed_tokens = 0

    @property
    def capacity(self) -> int:
        """The pool's size in tokens. It is allocated on first use, when the job's other models have their memory."""
        if not self._tree.capacity:
            self.resize(self._pool.affordable_slots())
        return self._tree.capacity

    def resize(self, capacity: int) -> None:
        """Start again with an empty pool of `capacity` tokens."""
        self._tree = PrefixTree(0)  # If the allocation fails, the tree must not list any slots.
        self._pool.resize(capacity)
        self._tree = PrefixTree(capacity)

    def forget(self) -> None:
        self._tree = PrefixTree(self._tree.capacity)

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        # Within a wave no token can be evicted, since all of them fit at once.
        for wave in by_budget(prompts, len, self.capacity):
            with self._holding(sum(map(len, wave))):
                yield from self._prefill(map(self._enter, wave))

    def steps(self, groups: Sequence[PromptGroup]) -> Steps:
        texts: list[list[int]] = []
        text_of: list[int] = []  # Each sample's index in `texts`. Samples that have written nothing share one text.
        for group in groups:
            for i, written in enumerate(group.written):
                if written or i == 0:
                    texts.append(group.prompt + written)
                text_of.append(len(texts) - 1)
        with self._holding(sum(group.max_slots for group in groups)):
            to_prefill, to_keep = itertools.tee(map(self._enter, texts))
            logits = torch.cat(list(self._prefill(to_prefill)))[to_device(text_of, self._device)]
            entered = list(to_keep)
            yield from self._decode(groups, [entered[text] for text in text_of], logits)

    @contextmanager
    def _holding(self, tokens: int) -> Iterator[None]:
        """Grow the pool to hold this many tokens, and empty the prefix tree if the block fails."""
        if tokens > self.capacity:
            self.resize(tokens)
        try:
            yield
        except Exception:
            self.forget()  # The tree may list slots that were never filled.
            raise

    def _enter(self, tokens: list[int]) -> Prompt:
        """Add a prompt to the prefix tree, which gives each of its tokens a slot."""
        node, slots, known = self._tree.extend(ROOT, tokens)
        # The last token is always computed, for its logits.
        return Prompt(tokens, node, slots, start=min(known, len(tokens) - 1))

    def _prefill(self, prompts: Iterable[Prompt]) -> Iterator[Tensor]:
        """Yield the logits after the prompts. They are taken lazily, so the tree is updated while a GPU computes."""
        prefill = flash.FlashPrefill if self._uses_flash else sdpa.SdpaPrefill
        for batch in by_budget(prompts, lambda prompt: prompt.new_tokens, self._pass_tokens):
            tokens: list[int] = []
            positions: list[int] = []
            slots: list[int] = []
            ends = []
            for prompt in batch:
                tokens += prompt.tokens[prompt.start :]
                positions += range(prompt.start, len(prompt.tokens))
                slots += prompt.slots[prompt.start :]
                ends.append(len(tokens) - 1)
            attentions = [prefill(part, batch) for part in self._pool.parts]
            yield self._forward(tokens, positions, slots, attentions, ends)

    def _decode(self, groups: Sequence[PromptGroup], samples: list[Prompt], logits: Tensor) -> Steps:
        """Run the decoding steps. Sampled tokens enter the tree too, so that later reads and rounds reuse them."""
        group_of = np.repeat(np.arange(len(groups)), [len(group.written) for group in groups])
        group_lengths = [len(group.prompt) for group in groups]
        group_written = [group.num_written for group in groups]
        lengths, written = np.array(group_lengths)[group_of], np.array(group_written)[group_of]
        nodes = [sample.node for sample in samples]
        most_written = max(group.num_written + group.max_new_tokens for group in groups)
        own_slots = np.empty((len(samples), most_written), dtype=np.int64)
        for i, sample in enumerate(samples):
            own_slots[i, : written[i]] = sample.slots[lengths[i] :]
        sample_of_group = dict(zip(group_of.tolist(), samples, strict=True))
        prompt_slots = [sample.slots[: group_lengths[i]] for i, sample in sample_of_group.items()]
        cohorts = list(split_into_cohorts(group_lengths, group_written, self._max_padding()))
        decode = flash.FlashDecode if self._uses_flash else sdpa.SdpaDecode
        attentions = [_Cohorts(decode, part, prompt_slots, cohorts) for part in self._pool.parts]

        while True:
            next_tokens = yield logits
            live, slots = np.array(list(next_tokens)), []
            for i, token in next_tokens.items():
                nodes[i], [slot], _ = self._tree.extend(nodes[i], [token])
                slots.append(slot)
            own_slots[live, written[live]] = slots
            positions = (lengths + written)[live].tolist()
            written[live] += 1
            for attention in attentions:
                attention.advance(group_of[live], own_slots[live], written[live])
            logits = self._forward(list(next_tokens.values()), positions, slots, attentions, range(len(live)))

    def _max_padding(self) -> float:
        if self._uses_flash:
            return math.inf  # FlashAttention needs no padding.
        return self.capacity * (_GPU_PADDING if self._device.type == "cuda" else _CPU_PADDING)

    def _forward(
        self,
        tokens: list[int],
        positions: list[int],
        slots: list[int],
        attentions: Sequence[Attention],
        read_at: Sequence[int],
    ) -> Tensor:
        self.computed_tokens += len(tokens)
        inputs = to_device([tokens, positions], self._device)
        return self._packed.logits(inputs[0], inputs[1], self._pool.plan(slots, attentions), np.array(read_at))


def split_into_cohorts(lengths: Sequence[int], written: Sequence[int], max_padding: float) -> Iterator[range]:
    """Yield each cohort's range of prompts, given their lengths and how many tokens their samples have written."""
    start = 0
    for newest in range(1, len(lengths)):
        together = lengths[start : newest + 1]
        if written[newest] != written[start] or len(together) * max(together) - sum(together) > max_padding:
            yield range(start, newest)
            start = newest
    yield range(start, len(lengths))


class _CohortAttention(Attention, Protocol):
    """The attention of one cohort while decoding."""

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64]) -> None: ...


class _Cohorts:
    """The attention of one decoding step. The cohorts attend separately, and share the rest of the forward pass."""

    def __init__(
        self,
        decode: Callable[[Tensor, Sequence[Slots]], _CohortAttention],
        pool: Tensor,
        prompts: Sequence[Slots],
        cohorts: Sequence[range],
    ) -> None:
        self._cohorts = [(members, decode(pool, [prompts[i] for i in members])) for members in cohorts]

    def advance(self, prompt_of: NDArray[np.int64], own_slots: NDArray[np.int64], written: NDArray[np.int64]) -> None:
        """Set up a step, given each live sample's prompt (in rising order) and its first `written` slots."""
        self._live: list[tuple[slice, _CohortAttention]] = []
        for prompts, decode in self._cohorts:
            start, end = np.searchsorted(prompt_of, [prompts.start, prompts.stop]).tolist()
            if start < end:
                decode.advance(prompt_of[start:end] - prompts.start, own_slots[start:end, : written[start]])
                self._live.append((slice(start, end), decode))

    def attend(self, layer: Layer, query: Tensor) -> Tensor:
        outputs = [decode.attend(layer, query[samples]) for samples, decode in self._live]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
