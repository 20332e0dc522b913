"""Every use that this package makes of another library's private names.

They can change in any release. The tests of the in-process engine compare torch's operators with plain torch, and
`tests/reward/integrations/test_frameworks.py` stops a real Ray job.
"""

from typing import Any


def flash_attention(*arguments: Any, **options: Any) -> Any:
    """Call the operator under `torch.nn.attention.varlen`, whose own arguments lack `seqused_k` in torch 2.11."""
    import torch

    return torch.ops.aten._flash_attention_forward.default(*arguments, **options)


def onednn_linear(weight: Any, bias: Any, typical_rows: int) -> Any:
    """Return a linear layer as a function, on the oneDNN operators that `torch.compile` uses for frozen weights."""
    import torch

    reordered = torch.ops.mkldnn._reorder_linear_weight(weight, typical_rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, reordered, bias, "none", [], "")


def ray_jobs() -> list[dict[str, Any]]:
    """Return the cluster's jobs. Ray's public list needs its dashboard, which clusters often leave out."""
    from ray._private import state

    return state.jobs()
