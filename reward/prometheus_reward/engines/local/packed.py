"""The fast runner: only tokens not seen before are computed, packed into one row without padding."""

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
from prometheus_reward.engines.local.decoding import Stem, Steps
from prometheus_reward.engines.local.forward import PackedModel
from prometheus_reward.engines.local.pool import ROOT, Pool, PrefixTree
from prometheus_reward.runtime import by_budget

_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 512, 16384
# The most padding in a cohort, as a share of the pool. Less makes more cohorts, whose calls cost a GPU more than a CPU.
_CPU_PADDING, _GPU_PADDING = 1 / 64, 1 / 8


class PackedRunner:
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
        """The pool is made on first use, when the job's other models have their memory."""
        if not self._tree.capacity:
            self.resize(self._pool.affordable_slots())
        return self._tree.capacity

    def resize(self, capacity: int) -> None:
        """Start again with an empty pool of `capacity` tokens."""
        self._tree = PrefixTree(0)  # In case there isn't the memory.
        self._pool.resize(capacity)
        self._tree = PrefixTree(capacity)

    def forget(self) -> None:
        self._tree = PrefixTree(self._tree.capacity)

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        # Within a wave no token can be evicted, since all of them fit at once.
        for wave in by_budget(prompts, len, self.capacity):
            with self._holding(sum(map(len, wave))):
                yield from self._prefill(map(self._enter, wave))

    def steps(self, stems: Sequence[Stem]) -> Steps:
        texts: list[list[int]] = []
        text_of: list[int] = []  # For each sample. Those of a new prompt have the same.
        for stem in stems:
            for i, written in enumerate(stem.written):
                if written or i == 0:
                    texts.append(stem.prompt + written)
                text_of.append(len(texts) - 1)
        with self._holding(sum(stem.room for stem in stems)):
            to_prefill, to_keep = itertools.tee(map(self._enter, texts))
            logits = torch.cat(list(self._prefill(to_prefill)))[to_device(text_of, self._device)]
            entered = list(to_keep)
            yield from self._decode(stems, [entered[text] for text in text_of], logits)

    @contextmanager
    def _holding(self, tokens: int) -> Iterator[None]:
        if tokens > self.capacity:
            self.resize(tokens)
        try:
            yield
        except Exception:
            self.forget()  # The tree may list slots that were never filled.
            raise

    def _enter(self, tokens: list[int]) -> Prompt:
        node, slots, known = self._tree.extend(ROOT, tokens)
        # The last token is always computed, for its logits.
        return Prompt(tokens, node, slots, start=min(known, len(tokens) - 1))

    def _prefill(self, prompts: Iterable[Prompt]) -> Iterator[Tensor]:
        """Takes the prompts as it needs them, so that later ones enter the tree while a GPU works on earlier ones."""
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

    def _decode(self, stems: Sequence[Stem], samples: list[Prompt], logits: Tensor) -> Steps:
        """What the samples write enters the tree too, so that a read or a round after this one finds it computed."""
        stem_of = np.repeat(np.arange(len(stems)), [len(stem.written) for stem in stems])
        lengths = np.array([len(stem.prompt) for stem in stems])[stem_of]
        written = np.array([stem.age for stem in stems])[stem_of]
        nodes = [sample.node for sample in samples]
        own_slots = np.empty((len(samples), max(stem.age + stem.ahead for stem in stems)), dtype=np.int64)
        for i, sample in enumerate(samples):
            own_slots[i, : written[i]] = sample.slots[lengths[i] :]
        sample_of_stem = dict(zip(stem_of.tolist(), samples, strict=True))
        prompt_slots = [sample.slots[: len(stems[i].prompt)] for i, sample in sample_of_stem.items()]
        cohorts = list(split([len(stem.prompt) for stem in stems], [stem.age for stem in stems], self._max_padding()))
        decode = flash.FlashDecode if self._uses_flash else sdpa.SdpaDecode
        attentions = [Cohorts(decode, part, prompt_slots, cohorts) for part in self._pool.parts]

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
                attention.advance(stem_of[live], own_slots[live], written[live])
            logits = self._forward(list(next_tokens.values()), positions, slots, attentions, range(len(live)))

    def _max_padding(self) -> float:
        if self._uses_flash:
            return math.inf  # It pads nothing.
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
