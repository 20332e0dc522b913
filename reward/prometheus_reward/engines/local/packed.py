"""The fast runner: only tokens not seen before are computed, packed into one row without padding."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from prometheus_reward.engines.local import flash, sdpa
from prometheus_reward.engines.local.attention import Attention, Plan, Prompt
from prometheus_reward.engines.local.decoding import Steps
from prometheus_reward.engines.local.forward import PackedModel
from prometheus_reward.engines.local.prefix_tree import ROOT, PrefixTree
from prometheus_reward.engines.local.transfer import to_device
from prometheus_reward.runtime import by_budget

_CPU_POOL_BYTES = 2 * 2**30
_GPU_POOL_SHARE = 0.3  # Of the free memory. Decoding copies its prompts' part, and a policy may need the rest.
_MAX_SLOTS = 2**19
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1024, 16384


class PackedRunner:
    def __init__(self, model: Any) -> None:
        self._model, self._on_gpu = model, model.device.type == "cuda"
        self._device, self._packed = model.device, PackedModel(model)
        head_size = model.base_model.layers[0].self_attn.head_dim
        self._slot_shape = (2, model.config.num_key_value_heads, head_size)
        self._kernels = flash if flash.supports(model.device, model.dtype, head_size) else sdpa
        self._pass_tokens = _GPU_PASS_TOKENS if self._on_gpu else _CPU_PASS_TOKENS
        self.pads = self._kernels is sdpa
        self.computed_tokens = 0
        self.resize(0)

    @property
    def capacity(self) -> int:
        """The pool is made on first use, when the job's other models have their memory."""
        if not self._tree.capacity:
            model, room = self._model, float(_CPU_POOL_BYTES)
            if self._on_gpu:
                torch.cuda.empty_cache()
                room = torch.cuda.mem_get_info(self._device)[0] * _GPU_POOL_SHARE
            slot_bytes = model.config.num_hidden_layers * math.prod(self._slot_shape) * model.dtype.itemsize
            self.resize(max(1, min(int(room // slot_bytes), _MAX_SLOTS)))
        return self._tree.capacity

    def resize(self, capacity: int) -> None:
        """Start again with an empty pool of `capacity` tokens."""
        self._tree, self._pool = PrefixTree(0), torch.empty(0)  # Free the old pool first.
        shape = (self._model.config.num_hidden_layers, capacity, *self._slot_shape)
        self._pool = torch.empty(shape, dtype=self._model.dtype, device=self._device)
        self._tree = PrefixTree(capacity)

    def forget(self) -> None:
        self._tree = PrefixTree(self._tree.capacity)

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        # Within a wave no token can be evicted, since all of them fit at once.
        for wave in by_budget(prompts, len, self.capacity):
            with self._holding(sum(map(len, wave))):
                yield from self._prefill(map(self._enter, wave))

    def steps(self, prompts: Sequence[list[int]], n: int, max_tokens: int) -> Steps:
        with self._holding(sum(len(prompt) + n * max_tokens for prompt in prompts)):
            to_prefill, entered = itertools.tee(map(self._enter, prompts))
            logits = torch.cat(list(self._prefill(to_prefill)))
            yield from self._decode(list(entered), logits, n, max_tokens)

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
            yield self._forward(tokens, positions, slots, self._kernels.Prefill(self._pool, batch), ends)

    def _decode(self, prompts: list[Prompt], logits: Tensor, n: int, max_tokens: int) -> Steps:
        """What the samples write enters the tree too, so that a read after them needn't compute it again."""
        attention = self._kernels.Decode(self._pool, prompts)
        lengths = np.array([len(prompt.tokens) for prompt in prompts])
        nodes = [prompt.node for prompt in prompts for _ in range(n)]
        own_slots = np.empty((len(nodes), max_tokens), dtype=np.int64)
        logits = logits.repeat_interleave(n, dim=0)
        for step in range(max_tokens):
            next_tokens = yield logits
            for sample, token in next_tokens.items():
                nodes[sample], [own_slots[sample, step]], _ = self._tree.extend(nodes[sample], [token])
            live = np.array(list(next_tokens))
            prompt_of = live // n
            attention.advance(prompt_of, own_slots[live, : step + 1])
            tokens, positions = list(next_tokens.values()), lengths[prompt_of] + step
            logits = self._forward(tokens, positions, own_slots[live, step], attention, range(len(live)))

    def _forward(
        self, tokens: list[int], positions: ArrayLike, slots: ArrayLike, attention: Attention, read_at: ArrayLike
    ) -> Tensor:
        self.computed_tokens += len(tokens)
        inputs = to_device(np.array([tokens, positions, slots]), self._device)
        plan = Plan(self._pool, inputs[2], attention)
        return self._packed.logits(inputs[0], inputs[1], plan, to_device(read_at, self._device))
