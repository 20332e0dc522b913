"""The memory for keys and values, and which of its slots holds which token of which prefix."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from prometheus_reward.engines.local.attention import Attention, DevicePlan, Plan, to_device

# The pool takes only some memory: decoding copies its prompts' keys and values, and a policy may share the GPU.
_CPU_BYTES = 2 * 2**30
_SHARE_OF_FREE_GPU_MEMORY = 0.3
_MAX_SLOTS = 2**19
ROOT = -1  # The prefix tree's node for the empty sequence.


class Pool:
    """The keys and values, with one slot for each token. `parts` has a tensor for the layers on each device."""

    def __init__(self, model: Any) -> None:
        layers = model.base_model.layers
        self.head_size: int = layers[0].self_attn.head_dim
        self._slot_shape, self._dtype = (2, model.config.num_key_value_heads, self.head_size), model.dtype
        self._layers_on: dict[torch.device, list[int]] = {}
        for number, layer in enumerate(layers):
            self._layers_on.setdefault(next(layer.parameters()).device, []).append(number)
        self.parts: list[Tensor] = []

    @property
    def devices(self) -> list[torch.device]:
        return list(self._layers_on)

    def affordable_slots(self) -> int:
        """Return how many slots fit. A token takes one on every device, so the least memory for a layer decides."""
        bytes_a_layer = min(_affordable_bytes(device) / len(layers) for device, layers in self._layers_on.items())
        slots = int(bytes_a_layer // (math.prod(self._slot_shape) * self._dtype.itemsize))
        return max(1, min(slots, _MAX_SLOTS))

    def resize(self, slots: int) -> None:
        self.parts = []  # Free the old ones first.
        self.parts = [
            torch.empty(len(layers), slots, *self._slot_shape, dtype=self._dtype, device=device)
            for device, layers in self._layers_on.items()
        ]

    def plan(self, new_slots: Sequence[int], attentions: Sequence[Attention]) -> Plan:
        """Return the plan of a pass that writes to `new_slots`, given an attention for each of `parts`."""
        places: dict[int, tuple[DevicePlan, int]] = {}
        for part, layers, attention in zip(self.parts, self._layers_on.values(), attentions, strict=True):
            on_device = DevicePlan(part, to_device(new_slots, part.device), attention)
            places |= {number: (on_device, index) for index, number in enumerate(layers)}
        return Plan(places)


def _affordable_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _CPU_BYTES
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE_GPU_MEMORY


class PrefixTree:
    """A tree of token sequences in `capacity` slots. When it is full, the least recently used token is evicted."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # (parent's node, token) -> (node, slot). Node numbers are never used twice, so what hangs below an evicted
        # token can't be reached again and just ages out.
        self._children: OrderedDict[tuple[int, int], tuple[int, int]] = OrderedDict()
        self._nodes = 0

    def extend(self, node: int, tokens: Iterable[int]) -> tuple[int, list[int], int]:
        """Add tokens below `node`. Return the last node, each token's slot, and how many were there already."""
        children, slots, known = self._children, [], 0
        for token in tokens:
            edge = (node, token)
            if edge in children:
                children.move_to_end(edge)
                known += 1
            else:
                free = len(children) if len(children) < self.capacity else children.popitem(last=False)[1][1]
                children[edge] = (self._nodes, free)
                self._nodes += 1
            node, slot = children[edge]
            slots.append(slot)
        return node, slots, known
