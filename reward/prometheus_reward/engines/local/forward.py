"""One forward pass of a model over packed tokens."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from prometheus_reward.engines.local import attention, graphs, onednn
from prometheus_reward.engines.local.architectures import has_experts
from prometheus_reward.engines.local.attention import Plan
from prometheus_reward.engines.local.transfer import to_device


class PackedModel:
    """It takes the model over: its attention is replaced, and so are some of its layers, by faster ones."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._graphs: graphs.Graphs | None = None
        self._is_spread = len({weight.device for weight in model.parameters()}) > 1
        model.set_attn_implementation(attention.NAME)
        if self._is_spread:
            return  # A graph belongs to one GPU, and a new layer would lack the hook that brings it its inputs.
        _fuse_norms(model)
        if onednn.supports(model):
            onednn.swap_linears(model)
        # Routing to experts may wait for the host, which a graph can't.
        if model.device.type == "cuda" and not has_experts(model.config):
            self._graphs = graphs.Graphs(functools.partial(_forward, model), model.device)

    def logits(self, tokens: Tensor, positions: Tensor, plan: Plan, read_at: NDArray[np.int64]) -> Tensor:
        """The logits after the tokens at the indices `read_at`, on the tokens' device."""
        if self._is_spread:
            # As a tensor, the indices would be moved to the first device, while they are used on the last.
            return _forward(self._model, tokens, positions, plan, read_at.tolist()).to(tokens.device)
        indices = to_device(read_at, tokens.device)
        if self._graphs is not None and len(tokens) <= graphs.MAX_TOKENS:
            return self._graphs.run(tokens, positions, plan, indices)
        return _forward(self._model, tokens, positions, plan, indices)


def _forward(
    model: Any, tokens: Tensor, positions: Tensor, plan: Plan, read_at: Tensor | list[int] | int = 0
) -> Tensor:
    output = model(tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=read_at, plan=plan)
    return output.logits[0]


def _fuse_norms(model: nn.Module) -> None:
    """Swap transformers' RMS norms, of eight kernels each, for torch's of one."""
    for name, module in list(model.named_modules()):
        # Gemma's norms, which scale by 1 + weight, have no `variance_epsilon`.
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            fused = nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
            fused.weight = module.weight
            model.set_submodule(name, fused)
