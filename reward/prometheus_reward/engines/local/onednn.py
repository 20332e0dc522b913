"""Linear layers by oneDNN, for float32 on x86 CPUs.

torch's own go through MKL, which rearranges the weights at every call and is half as fast on AMD's cores.
"""

from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_TOKENS = 64  # oneDNN chooses the weights' layout for this many. Any number works with it.


def supports(model: Any) -> bool:
    if model.device.type != "cpu" or model.dtype != torch.float32:
        return False
    if hasattr(model, "peft_config"):  # Adapters read the weights of the layers that they wrap.
        return False
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def swap_linears(model: nn.Module) -> None:
    # By name, so that each old weight is freed before the next one is copied.
    for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
        old = model.get_submodule(name)
        assert isinstance(old, nn.Linear)
        model.set_submodule(name, _Linear(old))


class _Linear(nn.Module):
    """It uses the operators that `torch.compile` turns a frozen linear layer into."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_TOKENS)
        self._bias = None if linear.bias is None else linear.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
