"""Keeping a failed completion behind the honest ones, whatever other rewards and the KL penalty make of it."""

import torch
from torch import Tensor

# A failed completion stays this far below the worst honest one, so that the two never tie.
FAILURE_MARGIN = 0.01


def excess_of_failures(returns: Tensor, failed: Tensor, counted: Tensor) -> Tensor:
    """What each failed completion must lose to come last among the `counted` ones along the last dimension.

    Where none is honest, all come down to the worst, so that no way to fail is better than another.
    """
    worst = returns.masked_fill(~counted, torch.inf).amin(-1, keepdim=True)
    worst_honest = returns.masked_fill(failed | ~counted, torch.inf).amin(-1, keepdim=True)
    ceiling = torch.where(worst_honest.isfinite(), worst_honest - FAILURE_MARGIN, worst)
    return (returns - ceiling).clamp(min=0) * (failed & counted)


def cap_group_advantages(advantages: Tensor, failed: Tensor, scored: Tensor) -> Tensor:
    """Tensors are [groups, completions]. What the failures lose leaves the baseline too, so a group still sums to 0."""
    excess = excess_of_failures(advantages, failed, scored)
    mean_excess = excess.sum(1, keepdim=True) / scored.sum(1, keepdim=True).clamp(min=1)
    return advantages - excess + mean_excess * scored
