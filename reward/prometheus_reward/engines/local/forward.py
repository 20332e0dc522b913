"""One forward pass over packed tokens, sped up by CUDA graphs on a GPU and by oneDNN's linear layers on a CPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from prometheus_reward.engines.local import attention
from prometheus_reward.engines.local.architectures import has_experts
from prometheus_reward.engines.local.attention import Layer, Plan, to_device
from prometheus_reward.private_names import onednn_linear

_SIZES = (16, 32, 64, 128, 192, 256, 384, 512)  # A CUDA graph's pass is padded to one of these numbers of tokens.
MAX_TOKENS = _SIZES[-1]
_TYPICAL_TOKENS = 64  # oneDNN chooses the weights' layout for this many. Any number works with it.


class PackedModel:
    """A model that runs on packed tokens. The given model is modified: its attention and some layers are replaced."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._graphs: _Graphs | None = None
        self._is_spread = len({weight.device for weight in model.parameters()}) > 1
        model.set_attn_implementation(attention.NAME)
        if self._is_spread:
            return  # A graph belongs to one GPU, and a new layer would lack the hook that moves inputs to its GPU.
        _fuse_norms(model)
        if supports_onednn(model):
            _swap_linears(model)
        # Routing to experts may wait for the host, which a graph can't.
        if model.device.type == "cuda" and not has_experts(model.config):
            self._graphs = _Graphs(model)

    def logits(self, tokens: Tensor, positions: Tensor, plan: Plan, read_at: NDArray[np.int64]) -> Tensor:
        """Return the logits after the tokens at the indices `read_at`, on the tokens' device."""
        if self._is_spread:
            # As a tensor, the indices would be moved to the first device, while they are used on the last.
            return _forward(self._model, tokens, positions, plan, read_at.tolist()).to(tokens.device)
        indices = to_device(read_at, tokens.device)
        if self._graphs is not None and len(tokens) <= MAX_TOKENS:
            return self._graphs.run(tokens, positions, plan, indices)
        return _forward(self._model, tokens, positions, plan, indices)


def _forward(model: Any, tokens: Tensor, positions: Tensor, plan: Any, read_at: Tensor | list[int] | int = 0) -> Tensor:
    """Return the logits at `read_at`, where 0 means at every token. `plan` is a `Plan` or a stand-in for one."""
    output = model(tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=read_at, plan=plan)
    return output.logits[0]


class _Graphs:
    """The model's forward pass as CUDA graphs, for each of `_SIZES`.

    A pass is recorded in pieces, from one layer's attention to the next. Attention itself runs as usual between them,
    so the graphs depend on neither the pool nor the sequences' lengths, and all can be recorded while the model loads.
    Later would be unsafe: during a recording, another thread fails if it synchronizes the GPU or draws random numbers.
    """

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        device = model.device
        self._tokens, self._positions = torch.zeros(2, MAX_TOKENS, dtype=torch.long, device=device)
        shapes = _Shapes()
        self._logits = _forward(model, self._tokens, self._positions, shapes)
        self._layers = shapes.layers
        # A graph reads and writes fixed addresses. Every layer and size uses these.
        self._query, self._key_value, self._attended = shapes.query, shapes.key_value, torch.zeros_like(shapes.query)

        self._memory = torch.cuda.graph_pool_handle()
        self._pieces: dict[int, list[torch.cuda.CUDAGraph]] = {}
        stream = torch.cuda.Stream(device)  # The default stream can't be recorded.
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(stream):
            for size in reversed(_SIZES):  # The smaller passes reuse the largest one's memory.
                self._record(model, size)
        stream.synchronize()

    def run(self, tokens: Tensor, positions: Tensor, plan: Plan, read_at: Tensor) -> Tensor:
        """Return the logits at `read_at`. Stale tokens in the padding don't matter, as only attention mixes tokens."""
        count = len(tokens)
        self._tokens[:count], self._positions[:count] = tokens, positions
        query, key_value, attended = self._query[:count], self._key_value[:count], self._attended[:count]
        first, *rest = self._pieces[min(size for size in _SIZES if size >= count)]
        first.replay()
        for layer, piece in zip(self._layers, rest, strict=True):
            attended.copy_(plan.store_and_attend(layer, query, key_value))
            piece.replay()
        return self._logits.index_select(0, read_at)

    def _record(self, model: Any, size: int) -> None:
        tokens, positions = self._tokens[:size], self._positions[:size]
        _forward(model, tokens, positions, _Shapes())  # Libraries initialize on first use, which can't be recorded.
        self._pieces[size] = []
        self._begin_piece(size)
        try:
            self._logits[:size] = _forward(model, tokens, positions, self)
        finally:
            self._pieces[size][-1].capture_end()

    def _begin_piece(self, size: int) -> None:
        self._pieces[size].append(torch.cuda.CUDAGraph())
        self._pieces[size][-1].capture_begin(self._memory, capture_error_mode="relaxed")

    def store_and_attend(self, layer: Layer, query: Tensor, key_value: Tensor) -> Tensor:
        """Stand in for a plan while recording: end a piece by writing attention's inputs, and begin the next one."""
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


def _fuse_norms(model: nn.Module) -> None:
    """Swap transformers' RMS norms, of eight kernels each, for torch's of one."""
    for name, module in list(model.named_modules()):
        # Gemma's norms, which scale by 1 + weight, have no `variance_epsilon`.
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            fused = nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
            fused.weight = module.weight
            model.set_submodule(name, fused)


def supports_onednn(model: Any) -> bool:
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return False
    if hasattr(model, "peft_config"):  # Adapters read the weights of the layers that they wrap.
        return False
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def _swap_linears(model: nn.Module) -> None:
    # Only names are listed, so that each old weight is freed before the next one is copied.
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        old = model.get_submodule(name)
        assert isinstance(old, nn.Linear)
        model.set_submodule(name, _Linear(old))


class _Linear(nn.Module):
    """A frozen linear layer on oneDNN. torch's MKL rearranges the weights at every call, and is half as fast on AMD."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        bias = None if linear.bias is None else linear.bias.detach()
        self._linear = onednn_linear(linear.weight.detach(), bias, _TYPICAL_TOKENS)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs)
