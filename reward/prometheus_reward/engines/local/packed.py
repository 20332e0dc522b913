"""The fast runner: only tokens not seen before are computed, packed into one row without padding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prometheus_reward.engines.local import attention
from prometheus_reward.engines.local.attention import Branches, Plan, Run
from prometheus_reward.engines.local.decoding import Steps
from prometheus_reward.engines.local.prefix_tree import ROOT, PrefixTree
from prometheus_reward.runtime import by_budget

_ARCHITECTURES = {"llama", "mistral", "mixtral", "qwen2", "qwen3"}
# Other kinds of rotary embedding depend on the longest sequence in the batch.
_FIXED_ROTARY = {"default", "linear", "llama3", "yarn"}
_CPU_POOL_BYTES = 2 * 2**30
_GPU_POOL_SHARE = 0.4  # Of the free memory; a policy may need the rest.
_MAX_SLOTS = 2**19
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1024, 16384
_HIDDEN = 2**30  # The position of a key that no query may see.


def can_pack(config: Any) -> bool:
    """Whether packing gives exactly the model's own results."""
    return config.model_type in _ARCHITECTURES and config.rope_parameters["rope_type"] in _FIXED_ROTARY


@dataclass(frozen=True)
class _Sequence:
    tokens: list[int]
    node: int
    slots: list[int]
    start: int
    """The first token to compute."""


class PackedRunner:
    def __init__(self, model: Any) -> None:
        self._model, self._on_gpu = model, model.device.type == "cuda"
        model.set_attn_implementation(attention.NAME)
        self._slot_shape = (2, model.config.num_key_value_heads, model.base_model.layers[0].self_attn.head_dim)
        self._pass_tokens = _GPU_PASS_TOKENS if self._on_gpu else _CPU_PASS_TOKENS
        self.computed_tokens = 0
        self.resize(0)

    @property
    def capacity(self) -> int:
        """The pool is made on first use, when the job's other models have their memory."""
        if not self._tree.capacity:
            model, room = self._model, float(_CPU_POOL_BYTES)
            if self._on_gpu:
                torch.cuda.empty_cache()
                room = torch.cuda.mem_get_info(model.device)[0] * _GPU_POOL_SHARE
            slot_bytes = model.config.num_hidden_layers * math.prod(self._slot_shape) * model.dtype.itemsize
            self.resize(max(1, min(int(room // slot_bytes), _MAX_SLOTS)))
        return self._tree.capacity

    def resize(self, capacity: int) -> None:
        """Start again with an empty pool of `capacity` tokens."""
        self._tree, self._pool = PrefixTree(0), torch.empty(0)  # Free the old pool first.
        shape = (self._model.config.num_hidden_layers, capacity, *self._slot_shape)
        self._pool = torch.empty(shape, dtype=self._model.dtype, device=self._model.device)
        self._tree = PrefixTree(capacity)

    def forget(self) -> None:
        self._tree = PrefixTree(self._tree.capacity)

    def next_logits(self, prompts: Sequence[list[int]]) -> Iterator[Tensor]:
        # Within a wave no token can be evicted, since all of them fit at once.
        for wave in by_budget(prompts, len, self.capacity):
            with self._holding(sum(map(len, wave))):
                yield from self._prefill([self._enter(prompt) for prompt in wave])

    def steps(self, prompts: Sequence[list[int]], n: int, max_tokens: int) -> Steps:
        with self._holding(sum(len(prompt) + n * max_tokens for prompt in prompts)):
            sequences = [self._enter(prompt) for prompt in prompts]
            logits = torch.cat(list(self._prefill(sequences))).repeat_interleave(n, dim=0)
            nodes = [sequence.node for sequence in sequences for _ in range(n)]

            # Each prompt has a row of keys: its own slots, then at every step one more column for each of its samples.
            # Padding repeats the prompt's own first slot. Any other might hold a NaN, which spreads even if masked.
            width = max(map(len, prompts))
            slots = torch.stack([self._tensor(s.slots + s.slots[:1] * (width - len(s.slots))) for s in sequences])
            position = self._tensor([len(prompt) for prompt in prompts])[:, None, None]
            columns = torch.arange(slots.size(1), device=slots.device)
            key_positions = torch.where(columns < position, columns, _HIDDEN).expand(-1, n, -1)
            own = torch.eye(n, dtype=torch.bool, device=slots.device)
            live = list(range(len(prompts)))

            while True:
                next_tokens = yield logits
                rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(index // n for index in next_tokens))}
                if len(rows) < len(live):  # Finished prompts leave the batch.
                    kept = self._tensor([row for row, prompt in enumerate(live) if prompt in rows])
                    slots, key_positions, position, live = slots[kept], key_positions[kept], position[kept], list(rows)

                # The new tokens enter the tree, so that a read after the samples needn't compute them again.
                fresh = []
                for index, token in next_tokens.items():
                    nodes[index], [slot], _ = self._tree.extend(nodes[index], [token])
                    fresh.append(slot)
                new_slots = self._tensor(fresh)

                # A finished sample's column gets padding, and each sample sees only its own column.
                places = self._tensor([rows[index // n] * n + index % n for index in next_tokens])
                column = slots[:, 0].repeat_interleave(n).index_copy_(0, places, new_slots)
                slots = torch.cat([slots, column.view(-1, n)], dim=1)
                key_positions = torch.cat([key_positions, torch.where(own, position, _HIDDEN)], dim=2)

                plan = Plan(self._pool, new_slots, [Branches(slots, position - key_positions, places)])
                logits = self._forward(list(next_tokens.values()), position.flatten()[places // n], plan, 0)
                position = position + 1

    @contextmanager
    def _holding(self, tokens: int) -> Iterator[None]:
        if tokens > self.capacity:
            self.resize(tokens)
        try:
            yield
        except Exception:
            self.forget()  # The tree may list slots that were never filled.
            raise

    def _enter(self, prompt: list[int]) -> _Sequence:
        node, slots, known = self._tree.extend(ROOT, prompt)
        # The last token is always computed, for its logits.
        return _Sequence(prompt, node, slots, min(known, len(prompt) - 1))

    def _prefill(self, sequences: list[_Sequence]) -> Iterator[Tensor]:
        for batch in by_budget(sequences, lambda each: len(each.tokens) - each.start, self._pass_tokens):
            tokens: list[int] = []
            runs = []
            for sequence in batch:
                new = sequence.tokens[sequence.start :]
                runs.append(Run(len(tokens), len(new), self._tensor(sequence.slots)))
                tokens += new
            positions = self._tensor([i for each in batch for i in range(each.start, len(each.tokens))])
            plan = Plan(self._pool, torch.cat([run.slots[-run.length :] for run in runs]), runs)
            yield self._forward(tokens, positions, plan, self._tensor([run.start + run.length - 1 for run in runs]))

    def _forward(self, tokens: list[int], positions: Tensor, plan: Plan, read_at: Tensor | int) -> Tensor:
        self.computed_tokens += len(tokens)
        inputs = self._tensor(tokens)[None]
        output = self._model(inputs, position_ids=positions[None], use_cache=False, logits_to_keep=read_at, plan=plan)
        return output.logits[0]

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self._model.device)
