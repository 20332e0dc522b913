"""Short forward passes as CUDA graphs, since Python takes longer to launch their kernels than a GPU to run them.

A pass is recorded in pieces, from one layer's attention to the next. Attention itself runs as usual between them, so
the graphs depend on neither the pool nor the sequences' lengths, and all can be recorded while the model loads. Later
would be unsafe: during a recording, another thread that draws random numbers on the GPU or synchronizes it fails.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prometheus_reward.engines.local.attention import Layer, Plan

Forward = Callable[[Tensor, Tensor, Any], Tensor]
"""From tokens, positions and a plan to every token's logits."""

_SIZES = (16, 32, 64, 128, 192, 256, 384, 512)  # A pass is padded to one of these numbers of tokens.
MAX_TOKENS = _SIZES[-1]


class Graphs:
    @torch.no_grad()
    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._tokens, self._positions = torch.zeros(2, MAX_TOKENS, dtype=torch.long, device=device)
        shapes = _Shapes()
        self._logits = forward(self._tokens, self._positions, shapes)
        self._layers = shapes.layers
        # A graph reads and writes fixed addresses. Every layer and size uses these.
        self._query, self._key_value, self._attended = shapes.query, shapes.key_value, torch.zeros_like(shapes.query)

        self._memory = torch.cuda.graph_pool_handle()
        self._pieces: dict[int, list[torch.cuda.CUDAGraph]] = {}
        stream = torch.cuda.Stream(device)  # The default stream can't be recorded.
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            for size in reversed(_SIZES):  # The smaller passes reuse the largest one's memory.
                self._record(forward, size)
        stream.synchronize()

    def run(self, tokens: Tensor, positions: Tensor, plan: Plan, read_at: Tensor) -> Tensor:
        """The logits at `read_at`. What is left in the padding doesn't matter, as only attention mixes tokens."""
        count = len(tokens)
        self._tokens[:count], self._positions[:count] = tokens, positions
        query, key_value, attended = self._query[:count], self._key_value[:count], self._attended[:count]
        first, *rest = self._pieces[min(size for size in _SIZES if size >= count)]
        first.replay()
        for layer, piece in zip(self._layers, rest, strict=True):
            attended.copy_(plan.store_and_attend(layer, query, key_value))
            piece.replay()
        return self._logits.index_select(0, read_at)

    def _record(self, forward: Forward, size: int) -> None:
        tokens, positions = self._tokens[:size], self._positions[:size]
        forward(tokens, positions, _Shapes())  # Libraries set themselves up on first use, which can't be recorded.
        self._pieces[size] = []
        self._begin_piece(size)
        try:
            self._logits[:size] = forward(tokens, positions, self)
        finally:
            self._pieces[size][-1].capture_end()

    def _begin_piece(self, size: int) -> None:
        self._pieces[size].append(torch.cuda.CUDAGraph())
        self._pieces[size][-1].capture_begin(self._memory, capture_error_mode="relaxed")

    def store_and_attend(self, layer: Layer, query: Tensor, key_value: Tensor) -> Tensor:
        """Stands in for a plan while recording: one piece ends by writing the inputs, the next reads the output."""
        size = len(query)
        self._query[:size], self._key_value[:size] = query, key_value
        self._pieces[size][-1].capture_end()
        self._begin_piece(size)
        return self._attended[:size]


class _Shapes:
    """Stands in for a plan, to learn what the layers pass to attention."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def store_and_attend(self, layer: Layer, query: Tensor, key_value: Tensor) -> Tensor:
        self.layers.append(layer)
        self.query, self.key_value = query.contiguous(), key_value
        return torch.zeros_like(self.query)
